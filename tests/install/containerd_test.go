//go:build node

package install

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"text/template"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
)

// The tests named TestContainerd run on older containerds too, in "make test-full".

const (
	mainConfig = "/etc/containerd/config.toml"
	confD      = "/etc/containerd/conf.d/"
	imports    = "imports = [\"/etc/containerd/conf.d/*.toml\"]\n"
	nri        = `plugins."io.containerd.nri.v1.nri"`
)

// criV2 is what a test node needs to run pods, in the format that every containerd reads.
var criV2 = fmt.Sprintf(`
# The operator's own settings.
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:test" # pinned
  restrict_oom_score_adj = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = %q
`, harness.Path(".tools/bin"))

// stopContainerd also keeps the next one's default config from writing to the host's /opt.
func stopContainerd(t *testing.T, n *harness.Node) {
	n.Stop(harness.Containerd)
	awaitPlugin(n, false)
	require.NoError(t, os.RemoveAll("/etc/containerd"))
	if _, err := os.Stat("/run/opt"); err != nil {
		n.Must("mkdir", "-p", "/run/opt/upper", "/run/opt/work")
		require.NoError(t, unix.Mount("overlay", "/opt", "overlay", 0, "lowerdir=/opt,upperdir=/run/opt/upper,workdir=/run/opt/work"))
	}
}

func awaitPlugin(n *harness.Node, connected bool) {
	n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Equal(c, connected, status.Plugin.Connected) })
}

// requireWorking starts containerd. With pods, its config has what a test node needs to run them.
func requireWorking(t *testing.T, n *harness.Node, pods bool) {
	n.Start(harness.Containerd)
	awaitPlugin(n, true)
	if !pods {
		return
	}
	n.Until("CRI serves", func() bool { return n.Exec("crictl", "inspecti", "localhost/workload:test").Code == 0 })
	removeAll(n, runMainJob(t, n))
}

func TestContainerdRunsEveryConfigThatSetupWrites(t *testing.T) {
	t.Parallel()
	harness.Run(t, harness.Options{GPUs: "rtx4090"}, func(t *testing.T, n *harness.Node) {
		native := strings.Replace(readFile(t, mainConfig), "enable_cdi = true\n", "", 1)
		off := "\n[" + nri + "]\n  disable = true # for now\n  disable_connections = true\n"
		for _, tc := range []struct {
			name  string
			pods  bool
			files map[string]string
		}{
			{"no file", false, nil},
			{"an empty file", false, map[string]string{mainConfig: ""}},
			{"the default config", false, map[string]string{mainConfig: n.Must("containerd", "config", "default")}},
			{"its own format, with drop-ins", true, map[string]string{mainConfig: native}},
			{"its own format, without", true, map[string]string{mainConfig: strings.Replace(native, imports, "", 1)}},
			{"version 2 with NRI off", true, map[string]string{mainConfig: "version = 2\n" + criV2 + off}},
			{"NRI off under a drop-in", true, map[string]string{mainConfig: "version = 2\n" + imports + criV2 + off}},
			{"a later drop-in turns NRI off", true, map[string]string{
				mainConfig: "version = 2\n" + imports + criV2, confD + "zz.toml": "version = 2\n" + off,
			}},
			{"a drop-in has CRI's section, with CDI off", true, map[string]string{
				mainConfig:               "version = 2\nimports = ['conf.d/*.toml']\n",
				confD + "99-nvidia.toml": "version = 2\n" + strings.Replace(criV2, "  restrict", "  enable_cdi = false\n  restrict", 1),
			}},
			{"saved on Windows", true, map[string]string{
				mainConfig: "\uFEFF" + strings.ReplaceAll("version = 2\n"+criV2+off, "\n", "\r\n"),
			}},
			{"saved on Windows, with drop-ins", false, map[string]string{mainConfig: "\uFEFFversion = 2\r\n" + imports}},
			{"an inline table", false, map[string]string{
				mainConfig: "version = 2\n[plugins]\n'io.containerd.nri.v1.nri' = {disable = true}",
			}},
			{"dotted keys", false, map[string]string{mainConfig: "version = 2\n[plugins]\n\"io.containerd.nri.v1.nri\".disable = true\n"}},
		} {
			n.Subtest(tc.name, func(t *testing.T, n *harness.Node) {
				stopContainerd(t, n)
				for path, text := range tc.files {
					writeFile(t, path, text)
				}
				state := func() map[string]string { return snapshot(t, "/etc/containerd", "/var/lib/mpshare") }
				original := state()

				require.Contains(t, n.Must("mpshare", "setup", "containerd", "--dry-run"), "+++ /etc/containerd/")
				require.Equal(t, original, state(), "after --dry-run")
				require.Contains(t, n.Must("mpshare", "setup", "containerd"), "systemctl restart containerd")
				written := state()
				require.Equal(t, "Nothing to change.\n", n.Must("mpshare", "setup", "containerd"))
				require.Equal(t, written, state(), "after a second run")
				n.Must("containerd", "config", "dump")
				requireWorking(t, n, tc.pods)

				n.Must("mpshare", "setup", "--undo")
				require.Equal(t, original, state(), "after --undo")
			})
			if t.Failed() {
				return // containerd may be down.
			}
		}
	})
}

func TestContainerdOfK3sKeepsTheChangeAcrossARestart(t *testing.T) {
	t.Parallel()
	const dir = "/var/lib/rancher/k3s/agent/etc/containerd/"
	harness.Run(t, harness.Options{GPUs: "rtx4090"}, func(t *testing.T, n *harness.Node) {
		base := "# File generated by k3s. DO NOT EDIT. Use config.toml.tmpl instead.\n" + "version = 2\n%s" +
			strings.Replace(criV2, "  restrict", "  enable_cdi = true\n  restrict", 1)
		program := strings.TrimSpace(n.Must("which", "containerd"))
		for name, base := range map[string]string{
			"a template": strings.Replace(base, "%s", "", 1),
			"a drop-in":  strings.Replace(base, "%s", "imports = ['"+dir+"config.toml.d/*.toml']\n", 1),
		} {
			n.Subtest(name, func(t *testing.T, n *harness.Node) {
				stopContainerd(t, n)
				writeFile(t, dir+"config.toml", base)
				original := snapshot(t, dir)
				require.Contains(t, n.Must("mpshare", "setup", "containerd", "--containerd", program), "systemctl restart k3s")
				require.Equal(t, base, readFile(t, dir+"config.toml"))

				// What k3s does at each start.
				templates := template.Must(template.New("base").Parse(base))
				if text, err := os.ReadFile(dir + "config.toml.tmpl"); err == nil {
					templates = template.Must(templates.New("custom").Parse(string(text)))
				}
				var generated strings.Builder
				require.NoError(t, templates.Execute(&generated, nil))
				writeFile(t, mainConfig, generated.String())
				requireWorking(t, n, true)

				n.Must("mpshare", "setup", "--undo")
				require.Equal(t, original, snapshot(t, dir))
			})
		}
	})
}

func TestValidatorHoldsPodsThatRequireThePlugin(t *testing.T) {
	t.Parallel()
	harness.Run(t, harness.Options{GPUs: "rtx4090"}, func(t *testing.T, n *harness.Node) {
		stopContainerd(t, n)
		writeFile(t, mainConfig, "version = 2\n"+criV2)
		n.Must("mpshare", "setup", "containerd")
		requireWorking(t, n, true)

		n.Stop(harness.Plugin)
		annotations := map[string]string{"required-plugins.noderesource.dev": `["mpshare"]`}
		_, err := n.RunPod(harness.Pod{Annotations: annotations}).TryCreate(harness.Container{})
		require.ErrorContains(t, err, `required plugin "mpshare"`)
	})
}

func TestContainerdLaunchesThePluginFromItsFolder(t *testing.T) {
	t.Parallel()
	harness.Run(t, harness.Options{GPUs: "rtx4090"}, func(t *testing.T, n *harness.Node) {
		n.Stop(harness.Plugin)
		stopContainerd(t, n)
		writeFile(t, mainConfig, "version = 2\n"+criV2+"["+nri+"]\nplugin_path = '/etc/nri/plugins'\n")
		n.Must("install", "-D", harness.Path("bin/mpshare-nri"), "/etc/nri/plugins/90-mpshare")
		n.Must("mpshare", "setup", "containerd")
		requireWorking(t, n, true)

		pods := runMainJob(t, n)
		n.Stop(harness.Containerd)
		awaitPlugin(n, false)
		requireWorking(t, n, false)
		n.AwaitHolders("triton-0", "triton-1")
		removeAll(n, pods)
	})
}
