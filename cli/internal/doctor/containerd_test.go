package doctor

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/cli/internal/podruntime"
	"mpshare.dev/mpshare/internal/api"
)

func TestThePluginMustBeConnectedToTheContainerdThatRunsPods(t *testing.T) {
	f := &facts{containerd: &containerd{Version: "v2.1.5-k3s1"}, status: &api.Status{}}
	f.status.Plugin = api.PluginStatus{Connected: true, Runtime: api.Runtime{Name: "containerd", Version: "v2.1.5-k3s1"}}
	assert.Empty(t, checkPlugin(f).findings)
	f.status.Plugin.Runtime.Version = "2.2.1"
	assert.Equal(t, []string{"plugin-not-connected"}, codesOf(checkPlugin(f).findings))
}

func TestRemedyNamesWhereASettingLasts(t *testing.T) {
	for _, tc := range []struct{ program, config, remedy string }{
		{"/usr/bin/containerd", "", "in /etc/containerd/config.toml or a file that it imports"},
		{"/var/lib/rancher/k3s/data/0f3a/bin/k3s", "", "template beside /var/lib/rancher/k3s/agent/etc/containerd/config.toml"},
		{"/mnt/big/data/0f3a/bin/k3s", "", "template beside /mnt/big/agent/etc/containerd/config.toml"},
		{"/var/lib/rancher/rke2/data/v1/bin/containerd", "", "restart RKE2"},
		{"/mnt/big/bin/containerd", "/etc/k0s/containerd.toml", "in a file in /etc/k0s/containerd.d"},
		{"/snap/microk8s/7394/bin/containerd", "/var/snap/microk8s/7394/args/containerd.toml", "containerd-template.toml"},
		{"/usr/bin/containerd", "/etc/cri/containerd.toml", "20-customization.part"},
	} {
		c := containerd{Containerd: podruntime.Identify(t.TempDir(), tc.program, tc.config)}
		c.Settings.Plugins.NRI.Disable, c.Settings.Plugins.OldCRI.EnableCDI = true, new(false)
		findings := c.findings("/var/run/cdi")
		require.Equal(t, []string{"nri-disabled", "containerd-cdi-disabled"}, codesOf(findings))
		assert.Contains(t, findings[0].Remedy, tc.remedy)
		assert.Contains(t, findings[1].Remedy, podruntime.OldCRIPlugin)
	}
}
