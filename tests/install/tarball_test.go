//go:build node

package install

import (
	"debug/elf"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

func run(t *testing.T, name string, args ...string) string {
	t.Helper()
	out, err := exec.Command(name, args...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return strings.TrimSpace(string(out))
}

func unpack(t *testing.T, tarball string) string {
	prefix := t.TempDir()
	run(t, "tar", "-C", prefix, "--strip-components=1", "-xf", tarball)
	return prefix
}

// requirePortable checks that the programs need nothing but glibc 2.28, and only mpsd and the CDI hook that.
func requirePortable(t *testing.T, prefix string, machine elf.Machine) {
	for _, name := range strings.Fields("mpsd mpshare mpshare-nri mpshare-hook mpshare-cdi-hook mpshare-runtime mpshare-nomad") {
		program, err := elf.Open(filepath.Join(prefix, "bin", name))
		require.NoError(t, err)
		defer program.Close()
		require.Equal(t, machine, program.Machine, name)
		require.Nil(t, program.Section(".symtab"), "%s is not stripped", name)
		if name != "mpsd" && name != "mpshare-cdi-hook" {
			require.Nil(t, program.Section(".interp"), "%s is not static", name)
			continue
		}
		libraries, err := program.ImportedLibraries()
		require.NoError(t, err)
		require.Subset(t, []string{"libc.so.6", "libdl.so.2", "libpthread.so.0", "ld-linux-aarch64.so.1"}, libraries)
		for _, tag := range []elf.DynTag{elf.DT_RPATH, elf.DT_RUNPATH, elf.DT_BIND_NOW, elf.DT_FLAGS, elf.DT_FLAGS_1} {
			values, _ := program.DynValue(tag)
			require.Empty(t, values, "%s: a search path would be the builder's, and NVML's symbols must be bound lazily", tag)
		}
		symbols, err := program.ImportedSymbols()
		require.NoError(t, err)
		newest := 0
		for _, symbol := range symbols {
			var minor int
			_, _ = fmt.Sscanf(symbol.Version, "GLIBC_2.%d", &minor)
			newest = max(newest, minor)
		}
		require.Positive(t, newest)
		require.LessOrEqual(t, newest, 28)
	}
}

func TestTarballIsCompleteAndPortable(t *testing.T) {
	t.Parallel()
	tarball := artifact(t, ".tar.gz")
	prefix := unpack(t, tarball)
	requirePortable(t, prefix, map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH])
	require.NoFileExists(t, prefix+"/bin/mpshare-dra")
	require.NoFileExists(t, prefix+"/bin/nvidia-cdi-hook", "that is the container toolkit's file")
	const toolkit = "github.com/NVIDIA/nvidia-container-toolkit"
	_, required, _ := strings.Cut(readFile(t, harness.Path("go.mod")), toolkit+" ")
	pinned := strings.Fields(required)[0]
	require.Contains(t, run(t, prefix+"/bin/mpshare-cdi-hook", "--version"), pinned)
	for _, notice := range []string{
		"Apache License", "Simon Eskildsen", "github.com/hashicorp/nomad@", "Mozilla Public License", toolkit + "@" + pinned + ": LICENSE",
	} {
		run(t, "grep", "-qF", notice, prefix+"/share/doc/mpshare/copyright")
	}

	version := run(t, prefix+"/bin/mpsd", "-version")
	require.Equal(t, version, run(t, prefix+"/bin/mpshare-nri", "-version"))
	require.Contains(t, run(t, prefix+"/bin/mpshare", "--version"), version)
	for _, part := range strings.FieldsFunc(strings.TrimPrefix(version, "v"), func(r rune) bool { return r == '-' }) {
		require.Contains(t, filepath.Base(tarball), part)
	}
	require.Contains(t, run(t, "zcat", prefix+"/share/man/man1/mpshare-setup.1.gz"), "--dry-run")
	require.Contains(t, run(t, "zcat", prefix+"/share/man/man8/mpsd.8.gz"), "-state-dir")
	completion := prefix + "/share/bash-completion/completions/mpshare"
	require.Contains(t, run(t, "bash", "-c", `. "$0" && complete -p mpshare`, completion), "mpshare")

	writeFile(t, prefix+"/share/man/man1/other.1", "")
	run(t, prefix+"/share/mpshare/uninstall")
	require.Equal(t, prefix+"/share/man/man1/other.1", run(t, "find", prefix, "!", "-type", "d"))
}

func TestPackageVersionsSortAsReleasesDo(t *testing.T) {
	t.Parallel()
	previous := "0"
	for _, tc := range []struct{ described, want string }{
		{"1234abc-dirty", "0.0.0+git19700102000000.1234abc.dirty"},
		{"v1.2.0-rc1", "1.2.0~rc1"},
		{"v1.2.0-rc1-2-g1234abc", "1.2.0~rc1+2.g1234abc"},
		{"v1.2.0", "1.2.0"},
		{"v1.2.0-3-g1234abc", "1.2.0+3.g1234abc"},
		{"v1.2.0-10-g0000abc-dirty", "1.2.0+10.g0000abc+dirty"},
		{"1.10.0", "1.10.0"},
	} {
		require.Equal(t, tc.want, run(t, harness.Path("packaging/package-version"), tc.described, "86400"))
		run(t, "dpkg", "--compare-versions", previous, "lt", tc.want)
		previous = tc.want
	}
}
