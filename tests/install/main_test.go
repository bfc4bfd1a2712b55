//go:build node

// Package install tests mpshare as operators get it: "mpshare setup" against a real
// containerd, and the packages and units in a clean Debian under a real systemd.
package install

import (
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

// artifact returns this machine's package with an extension.
func artifact(t *testing.T, extension string) string {
	t.Helper()
	files, err := filepath.Glob(harness.Path("dist", "mpshare_*_"+runtime.GOARCH+extension))
	require.NoError(t, err)
	require.Len(t, files, 1, `run "make dist-%s"`, runtime.GOARCH)
	return files[0]
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}

// snapshot returns the mode and text of everything in these folders.
func snapshot(t *testing.T, dirs ...string) map[string]string {
	t.Helper()
	files := map[string]string{}
	for _, dir := range dirs {
		require.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
			if os.IsNotExist(err) {
				return nil
			} else if err != nil {
				return err
			}
			files[path] = info.Mode().String()
			if info.Mode().IsRegular() {
				files[path] += "\n" + readFile(t, path)
			}
			return nil
		}))
	}
	return files
}

// runMainJob runs two pods on half of an RTX 4090 each, and checks that their limits bind.
func runMainJob(t *testing.T, n *harness.Node) []harness.Applied {
	t.Helper()
	pods := n.Apply("two-halves")
	require.Len(t, pods, 2)
	for _, pod := range pods {
		require.NoError(t, pod.Err)
		app := pod.Containers["app"]
		require.Equal(t, "0=12218M", app.Env()["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"])
		require.Contains(t, app.Must("gpu-client", "--alloc", "10Gi"), "mps=true")
		require.Contains(t, app.Exec("gpu-client", "--alloc", "13Gi").Output(), "OUT_OF_MEMORY")
	}
	return pods
}

func removeAll(n *harness.Node, pods []harness.Applied) {
	for _, pod := range pods {
		pod.Remove()
	}
	n.AwaitHolders()
}
