//go:build vm

package vm

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
	"mpshare.dev/mpshare/tests/harness/images"
	"mpshare.dev/mpshare/tests/simulator"
)

// originalConfig is a copy of /etc/containerd from before mpshare.
const originalConfig = "/checkout/containerd"

// guest is the machine that this process is on.
type guest struct {
	*harness.Node
	t *testing.T
}

func attach(t *testing.T) guest {
	g := guest{harness.Attach(t), t}
	g.SystemdCgroups = true
	require.Equal(t, "running\n", g.Exec("systemctl", "is-system-running", "--wait").Stdout, g.Must("systemctl", "--failed"))
	return g
}

func firstBoot(t *testing.T) {
	g := attach(t)
	t.Log("the guest is a usual host")
	require.Equal(t, "systemd\n", g.Must("cat", "/proc/1/comm"))
	require.Equal(t, "cgroup2fs\n", g.Must("stat", "--file-system", "--format=%T", "/sys/fs/cgroup"))
	require.NoError(t, images.Write("/run/images.tar", harness.Path()))
	g.Must("ctr", "--namespace", "k8s.io", "images", "import", "--local", "/run/images.tar")
	g.Must("cp", "-a", "/etc/containerd", originalConfig)

	t.Log("the package is installed and set up")
	g.Must("dpkg", "--install", "mpshare.deb")
	require.Equal(t, "inactive", g.property("mpsd", "ActiveState"))
	g.Must("mpshare", "setup", "--restart")
	g.requireHealthy()

	t.Log("a pod gets its share")
	client := g.runClient("client")
	g.requireLimited(client)
	require.Regexp(t, `^0::/kubepods.slice/.*/cri-containerd-\w+\.scope\n$`, g.cgroupOf(client.PID()))
	server := g.Status().Pools[0].ServerPID
	require.Equal(t, "0::/mpshare-mps\n", g.cgroupOf(server))

	t.Log("an overrun is ended")
	greedy := g.RunPod(harness.Pod{Name: "greedy", Annotations: harness.Ask("fraction=0.5")}).Run(harness.Container{})
	greedy.Spawn("env -u CUDA_MPS_PINNED_DEVICE_MEM_LIMIT gpu-client --busy --alloc 20Gi --hold inf")
	greedy.AwaitLog(`mpshare: overrun: ended process "gpu-client"`)
	g.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Len(c, status.Ended, 1) })
	require.True(t, greedy.Running(), "only the process is ended")
	greedy.Pod.Remove()
	g.requireUninterrupted(client, server)

	t.Log("the units are restarted under the client")
	g.requireReplaces([]string{"mpsd"}, "systemctl", "restart", "mpsd")
	g.requireUninterrupted(client, server)
	g.requireReplaces([]string{"mpsd", "mpshare-nri"}, "systemctl", "kill", "--signal=KILL", "mpsd", "mpshare-nri")
	g.requireUninterrupted(client, server)

	t.Log("systemd is reloaded, and the client keeps its devices")
	g.Must("systemctl", "daemon-reload")
	g.requireUninterrupted(client, server)
	// Before version 240, systemd finds a container's devices by these links alone.
	for _, device := range []string{"/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm"} {
		link := strings.TrimSpace(g.Must("stat", "--format=/dev/char/%Hr:%Lr", device))
		assert.Equal(t, device+"\n", g.Exec("realpath", link).Output())
	}

	t.Log("the package is upgraded under the client")
	g.requireReplaces([]string{"mpsd", "mpshare-nri"}, "dpkg", "--install", "mpshare-next.deb")
	require.Contains(t, g.Must("dpkg-query", "--show", "mpshare"), "+next")
	g.requireUninterrupted(client, server)

	t.Log("a container sees the /dev/shm that mpsd has mounted, as older drivers need")
	client.Pod.Remove()
	g.AwaitHolders()
	g.Must("mpshare", "drain")
	g.Must("sh", "-c", "mkdir -p /etc/mpshare && echo 'sharedShm: always' >/etc/mpshare/config.yaml")
	g.Must("systemctl", "restart", "mpsd")
	g.Must("mpshare", "drain", "--undo")
	client = g.runClient("until-reboot")
	require.Contains(t, client.Must("cat", "/proc/mounts"), "mpshare /dev/shm")

	t.Log("both daemons answer systemd's watchdog")
	for _, unit := range []string{"mpsd", "mpshare-nri"} {
		ping := g.time(unit, "WatchdogTimestampMonotonic")
		g.Until(unit+" has pinged", func() bool { return g.time(unit, "WatchdogTimestampMonotonic") > ping })
	}
	g.requireHealthy()
}

func secondBoot(t *testing.T) {
	g := attach(t)
	t.Log("the boot has started mpshare before containerd")
	g.requireHealthy()
	for _, unit := range []string{"mpsd", "mpshare-nri"} {
		require.Less(t, g.time(unit, "ActiveEnterTimestampMonotonic"), g.time("containerd", "InactiveExitTimestampMonotonic"), unit)
	}

	t.Log("the last boot's share is free, and a pod gets one")
	g.AwaitHolders()
	client := g.runClient("client")
	g.requireLimited(client)

	t.Log("the package is not removed under a client")
	server := g.Status().Pools[0].ServerPID
	refused := g.Exec("env", "MPSHARE_UNDO_TIMEOUT=0s", "dpkg", "--purge", "mpshare")
	require.NotZero(t, refused.Code)
	require.Contains(t, refused.Stderr, `still held by pod "default/client"`)
	g.requireUninterrupted(client, server)

	t.Log("removal leaves nothing")
	pods, err := g.CRI.ListPodSandbox(g.Context(), &cri.ListPodSandboxRequest{})
	require.NoError(t, err)
	for _, pod := range pods.Items {
		require.NoError(t, g.TryRemovePod(g.Context(), pod.Id))
	}
	g.Must("dpkg", "--purge", "mpshare")
	g.Must("rm", "-r", "/etc/mpshare") // That is the operator's own.
	g.Must("diff", "-r", originalConfig, "/etc/containerd")
	require.Empty(t, g.Must("find", "/etc", "/usr", "/run", "/var", "/dev", "/sys/fs/cgroup", "-ignore_readdir_race",
		"(", "-name", "*mpshare*", "-o", "-name", "mpsd*", ")", "-print"))
	require.NotContains(t, g.Must("cat", "/proc/1/mounts"), "mpshare")
	require.NotContains(t, g.Must("systemctl", "list-units", "--all"), "mps")
	require.Empty(t, g.driver().Holders)
	require.Equal(t, "DEFAULT", g.driver().GPUs[0].ComputeMode)
	g.Must("systemctl", "restart", "containerd")
	require.True(t, g.RunPod(harness.Pod{}).Run(harness.Container{}).Running())
}

func (g guest) property(unit, name string) string {
	g.t.Helper()
	return strings.TrimSpace(g.Must("systemctl", "show", "--value", "--property", name, unit))
}

func (g guest) time(unit, name string) int {
	g.t.Helper()
	microseconds, err := strconv.Atoi(g.property(unit, name))
	require.NoError(g.t, err)
	require.Positive(g.t, microseconds)
	return microseconds
}

func (g guest) cgroupOf(pid int) string {
	g.t.Helper()
	return g.Must("cat", fmt.Sprintf("/proc/%d/cgroup", pid))
}

func (g guest) driver() (status simulator.Status) {
	g.t.Helper()
	require.NoError(g.t, json.Unmarshal([]byte(g.Must(harness.Path("bin/gpusim"), "status")), &status))
	return status
}

// requireHealthy checks that doctor passes, and that systemd has had no cause to restart a unit.
func (g guest) requireHealthy() {
	g.t.Helper()
	g.AwaitReady()
	g.t.Log(g.Must("mpshare", "doctor"))
	for _, unit := range []string{"mpsd", "mpshare-nri"} {
		require.Equal(g.t, "0", g.property(unit, "NRestarts"), unit)
	}
}

// runClient runs a pod on half of the GPU, whose first process holds memory there.
func (g guest) runClient(name string) *harness.Instance {
	g.t.Helper()
	g.AwaitReady()
	pod := g.RunPod(harness.Pod{Name: name, Annotations: harness.Ask("fraction=0.5")})
	app := pod.Run(harness.Container{Command: []string{"gpu-client", "--alloc", "1Gi", "--hold", "inf"}})
	app.AwaitLog("mps=true")
	return app
}

func (g guest) requireLimited(client *harness.Instance) {
	g.t.Helper()
	require.Contains(g.t, client.Must("gpu-client", "--alloc", "8Gi"), "mps=true")
	require.Contains(g.t, client.Exec("gpu-client", "--alloc", "13Gi").Output(), "OUT_OF_MEMORY")
}

// requireReplaces runs a command, and waits until these units have new processes.
func (g guest) requireReplaces(units []string, command ...string) {
	g.t.Helper()
	old := map[string]string{}
	for _, unit := range units {
		old[unit] = g.property(unit, "MainPID")
	}
	g.Must(command[0], command[1:]...)
	for _, unit := range units {
		g.Until(unit+" is replaced", func() bool {
			pid := g.property(unit, "MainPID")
			return pid != old[unit] && pid != "0" && g.property(unit, "ActiveState") == "active"
		})
	}
	g.AwaitReady()
}

// requireUninterrupted checks that the client is still on its server, and that a new process beside it can open the devices.
func (g guest) requireUninterrupted(client *harness.Instance, server int) {
	g.t.Helper()
	g.AwaitHolders(client.Pod.Name)
	require.True(g.t, client.Running(), client.Logs())
	servers := map[int]int{}
	for _, process := range g.driver().GPUs[0].Processes {
		servers[process.PID] = process.Server
	}
	require.Equal(g.t, server, servers[client.PID()])
	g.requireLimited(client)
}
