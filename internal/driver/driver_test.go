package driver

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/problem"
)

// tree makes each "FILE" and "LINK -> TARGET" under a new root.
func tree(t *testing.T, entries ...string) string {
	root := t.TempDir()
	for _, entry := range entries {
		name, target, isLink := strings.Cut(entry, " -> ")
		path := filepath.Join(root, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		if isLink {
			require.NoError(t, os.Symlink(target, path))
		} else {
			require.NoError(t, os.WriteFile(path, nil, 0o755))
		}
	}
	return root
}

func TestLinksAreFollowedWithinTheRoot(t *testing.T) {
	root := tree(t,
		"usr/lib/libnvidia-ml.so.1 -> /etc/alternatives/nvml", "etc/alternatives/nvml -> /opt/gpu/lib/libnvidia-ml.so.580.1",
		"usr/lib/libcuda.so.1 -> ../../opt/cuda/libcuda.so.580.1", "usr/lib/libc.so.6",
		"opt/gpu/lib/libnvidia-ml.so.580.1", "opt/cuda/libcuda.so.580.1",
		"opt/gpu/bin/"+ControlProgram, "usr/sbin/"+ServerProgram+" -> /opt/mps/"+ServerProgram, "opt/mps/"+ServerProgram)
	install, err := find([]string{root}, "")
	require.NoError(t, err)
	require.Equal(t, "580.1", install.Version())
	require.Equal(t, []string{root + "/opt/gpu/lib", root + "/opt/cuda"}, install.LibraryDirs())

	libraries, err := install.OwnLibraries()
	require.NoError(t, err)
	nvml, cuda := root+"/opt/gpu/lib/libnvidia-ml.so.580.1", root+"/opt/cuda/libcuda.so.580.1"
	require.Equal(t, map[string]string{NVML: nvml, filepath.Base(nvml): nvml, CUDA: cuda, filepath.Base(cuda): cuda}, libraries)
	for name, dir := range map[string]string{ControlProgram: "/opt/gpu/bin/", ServerProgram: "/opt/mps/"} {
		path, err := install.Program(name)
		require.NoError(t, err)
		require.Equal(t, root+dir+name, path)
	}
}

func TestLibrariesOfTheLoadedModuleComeFirst(t *testing.T) {
	rootWith := func(version string) string {
		return tree(t, "lib64/libnvidia-ml.so."+version, "lib64/libnvidia-ml.so.1 -> libnvidia-ml.so."+version)
	}
	roots := []string{rootWith("550.1"), rootWith("580.1")}
	for module, want := range map[string]string{"NVRM version: Kernel Module  580.1  Release": roots[1], "": roots[0], "590.1": roots[0]} {
		install, err := find(roots, module)
		require.NoError(t, err)
		require.Equal(t, want, install.Root, module)
	}
}

func TestBrokenLinksAreNoDriver(t *testing.T) {
	_, err := find([]string{tree(t, "usr/lib/"+NVML+" -> gone", "lib/"+NVML+" -> "+NVML)}, "")
	require.Equal(t, problem.DriverMissing.Code, problem.From(err, problem.DriverError).Code)
}
