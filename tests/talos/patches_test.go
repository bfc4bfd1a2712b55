//go:build node

package talos

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/pelletier/go-toml/v2"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"mpshare.dev/mpshare/tests/harness"
)

func TestTalosctlAcceptsThePatches(t *testing.T) {
	talosctl := func(args ...string) string {
		out, err := exec.Command(harness.Path(".tools/bin/talosctl"), args...).CombinedOutput()
		require.NoError(t, err, `%s(talosctl comes from "make tools-talos")`, out)
		return string(out)
	}
	worker := filepath.Join(t.TempDir(), "worker.yaml")
	talosctl("gen", "config", "test", "https://localhost:6443", "--output-types=worker", "--output="+worker,
		"--config-patch=@"+harness.Path("configs/talos/driver-patch.yaml"),
		"--config-patch=@"+harness.Path("configs/talos/chart-patch.yaml"))
	require.Contains(t, talosctl("validate", "--strict", "--mode=metal", "--config="+worker), "is valid")

	var patched struct {
		Machine struct {
			NodeLabels map[string]string
			Files      []struct{ Path, Content string }
		}
	}
	data, err := os.ReadFile(worker)
	require.NoError(t, err)
	require.NoError(t, yaml.Unmarshal(data, &patched))
	require.Equal(t, "true", patched.Machine.NodeLabels["mpshare.dev/enabled"])
	require.Len(t, patched.Machine.Files, 1)
	require.Equal(t, "/etc/cri/conf.d/20-customization.part", patched.Machine.Files[0].Path)

	// The settings are those that every test node's containerd runs with.
	tested, err := os.ReadFile(harness.Path("configs/containerd/mpshare.toml"))
	require.NoError(t, err)
	require.Equal(t, pluginSettings(t, tested), pluginSettings(t, []byte(patched.Machine.Files[0].Content)))
}

func pluginSettings(t *testing.T, text []byte) map[string]any {
	t.Helper()
	var config struct{ Plugins map[string]any }
	require.NoError(t, toml.Unmarshal(text, &config))
	require.NotEmpty(t, config.Plugins)
	return config.Plugins
}
