//go:build node

package install

import (
	"encoding/json"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
	"mpshare.dev/mpshare/tests/simulator"
)

const containerdUnit = `[Service]
Type=notify
ExecStart=/usr/sbin/containerd
Delegate=yes
KillMode=process

[Install]
WantedBy=multi-user.target
`

// machine is a clean Debian under systemd, within a test node, with containerd and
// the simulated driver. The harness reaches its containerd and its mpsd in place of the node's.
type machine struct {
	*harness.Node
	t    *testing.T
	init string
}

func onMachine(t *testing.T, body func(t *testing.T, m machine)) {
	harness.Run(t, harness.Options{GPUs: "rtx4090", NoDriver: true}, func(t *testing.T, n *harness.Node) {
		for _, daemon := range []harness.Daemon{harness.Plugin, harness.MPSD, harness.Containerd} {
			n.Stop(daemon)
		}
		m := boot(t, n)
		defer func() {
			if t.Failed() {
				t.Log(m.exec("journalctl", "--no-pager", "--lines=40", "--exclude-identifier=containerd"))
			}
		}()
		m.must("/checkout/bin/gpusim", "install", "--gpus", "/run/testnode/gpus.yaml")
		m.must("systemctl", "enable", "--now", "containerd")
		m.must("ctr", "--namespace", "k8s.io", "images", "import", "--local", "/run/testnode/images.tar")
		body(t, m)
	})
}

func boot(t *testing.T, n *harness.Node) machine {
	const root = "/var/lib/machine"
	tarball := harness.Path(".tools/debian/root.tar")
	require.FileExists(t, tarball, `run "make tools-debian"`)
	n.Must("mkdir", root)
	n.Must("tar", "-C", root, "-xf", tarball)
	// The simulator installs itself only on an overlay.
	n.Must("mkdir", root+"-upper", root+"-work")
	n.Must("mount", "-t", "overlay", "-o", "lowerdir="+root+"/usr,upperdir="+root+"-upper,workdir="+root+"-work", "overlay", root+"/usr")
	for _, tool := range []string{"containerd", "containerd-shim-runc-v2", "ctr", "runc", "nvidia-cdi-hook"} {
		require.NoError(t, os.Symlink("/checkout/.tools/bin/"+tool, root+"/usr/sbin/"+tool))
	}
	n.Must("cp", "-R", "/etc/cni", root+"/etc/")
	writeFile(t, root+"/etc/resolv.conf", "")
	writeFile(t, root+"/etc/hosts", "")
	writeFile(t, root+"/etc/systemd/system/containerd.service", containerdUnit)
	writeFile(t, root+mainConfig, "version = 2\n"+strings.Replace(criV2, harness.Path(), "/checkout", 1)+"["+nri+"]\ndisable = true\n")

	log, err := os.Create("/var/log/systemd.log")
	require.NoError(t, err)
	defer log.Close()
	init := exec.Command(harness.Path("tests/install/boot.sh"), root, harness.Path())
	init.Stdout, init.Stderr = log, log
	init.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID, Setsid: true}
	require.NoError(t, init.Start()) // It ends with the node.
	m := machine{n, t, strconv.Itoa(init.Process.Pid)}
	n.Until("systemd has booted", func() bool {
		require.NotContains(t, readFile(t, "/proc/"+m.init+"/status"), "zombie", "systemd has ended")
		_, err := os.Stat(m.path("/run/systemd/private"))
		return err == nil && m.exec("systemctl", "is-active", "multi-user.target").Code == 0
	})
	for _, dir := range []string{"/run/containerd", "/run/mpshare", "/var/log/pods"} {
		n.Must("mkdir", "-p", dir)
		n.Must("mv", dir, dir+".node")
		require.NoError(t, os.Symlink(m.path(dir), dir))
	}
	n.Must("mkdir", m.path("/var/log/pods"))
	t.Cleanup(func() { _ = os.Remove("/var/log/pods") })
	return m
}

// path is where the node sees one of the machine's files.
func (m machine) path(path string) string { return "/proc/" + m.init + "/root" + path }

// inside is where the machine sees one of the checkout's files.
func inside(path string) string { return "/checkout" + strings.TrimPrefix(path, harness.Path()) }

func (m machine) exec(command ...string) harness.Result {
	m.t.Helper()
	return m.Exec("nsenter", append([]string{"--target", m.init, "--mount", "--pid", "--",
		"/usr/bin/env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin"}, command...)...)
}

func (m machine) must(command ...string) string {
	m.t.Helper()
	result := m.exec(command...)
	require.Zero(m.t, result.Code, "%q: %s", command, result)
	return result.Stdout
}

func (m machine) property(unit, name string) string {
	m.t.Helper()
	return strings.TrimSpace(m.must("systemctl", "show", "--value", "--property", name, unit))
}

func (m machine) driver() (status simulator.Status) {
	m.t.Helper()
	require.NoError(m.t, json.Unmarshal([]byte(m.must("/checkout/bin/gpusim", "status")), &status))
	return status
}

// setUp does what the docs say to do after installing.
func (m machine) setUp() {
	m.t.Helper()
	require.Contains(m.t, m.must("mpshare-cdi-hook", "--version"), "NVIDIA CDI Hook")
	m.must("mpshare", "setup", "--restart")
	m.AwaitReady()
	require.Empty(m.t, m.exec("systemd-analyze", "verify", "--man=no", "mpsd.service", "mpshare-nri.service").Output())
	require.Contains(m.t, m.must("mpshare", "setup", "--restart"), "Nothing to change.")
	m.Until("CRI serves", func() bool { return m.Exec("crictl", "inspecti", "localhost/workload:test").Code == 0 })
}

// requireNoTrace compares the machine with how it was before mpshare.
func (m machine) requireNoTrace(config map[string]string) {
	m.t.Helper()
	require.Equal(m.t, config, snapshot(m.t, m.path("/etc/containerd")))
	require.Empty(m.t, m.must("find", "/etc", "/usr", "/run", "/var/lib", "/sys/fs/cgroup", "-ignore_readdir_race",
		"-name", "journal", "-prune", "-o", "-path", "/run/gpusim", "-prune", "-o",
		"(", "-name", "*mpshare*", "-o", "-name", "mpsd*", ")", "-print"))
	require.NotContains(m.t, m.must("cat", "/proc/1/mounts"), "mpshare")
	driver := m.driver()
	require.Empty(m.t, driver.Holders)
	require.Equal(m.t, "DEFAULT", driver.GPUs[0].ComputeMode)
}
