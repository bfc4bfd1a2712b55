package daemonset

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyTheChartsFilesAreReplacedOrRemoved(t *testing.T) {
	empty, err := os.Open(os.DevNull)
	require.NoError(t, err)
	defer empty.Close()
	sources := map[string]*os.File{}
	for _, name := range hostFiles {
		sources[name] = empty
	}
	dir := t.TempDir()
	hook := filepath.Join(dir, "nvidia-cdi-hook")
	require.NoError(t, os.WriteFile(hook, []byte("the toolkit's"), 0o755))

	require.ErrorContains(t, install(dir, sources), "nvidia-cdi-hook that is not the chart's")
	require.NoError(t, removeInstalled(dir))
	kept, err := os.ReadFile(hook)
	require.NoError(t, err)
	require.Equal(t, "the toolkit's", string(kept))

	require.NoError(t, os.Remove(hook))
	require.NoError(t, install(dir, sources))
	require.NoError(t, install(dir, sources), "an upgrade")
	require.FileExists(t, filepath.Join(dir, "mpshare-cdi-hook"))
	require.NoError(t, os.WriteFile(hook, []byte("an older release's"), 0o755))
	require.NoError(t, install(dir, sources))
	require.FileExists(t, hook, "an older release's containers may still name it")
	require.NoError(t, removeInstalled(dir))
	require.NoDirExists(t, dir)
}
