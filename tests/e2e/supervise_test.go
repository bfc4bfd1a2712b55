//go:build node

package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
)

// awaitNewServer waits until the first pool is ready with a server other than the one that it had.
func awaitNewServer(n *harness.Node, before api.PoolStatus) api.PoolStatus {
	return n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
		require.True(c, status.Ready)
		assert.NotContains(c, []int{0, before.ServerPID}, status.Pools[0].ServerPID)
	}).Pools[0]
}

func TestDeadOrFrozenMPSIsReplaced(t *testing.T) {
	for _, gpus := range []string{"l4x4", "rtx2080ti"} {
		t.Run(gpus, func(t *testing.T) {
			onNode(t, harness.Options{GPUs: gpus}, func(t *testing.T, n *harness.Node) {
				app := askingPod(n, "web", "memory=4Gi").Run(harness.Container{UID: 1000})
				for _, harm := range []func(api.PoolStatus){
					func(pool api.PoolStatus) { signal(t, pool.ServerPID, syscall.SIGKILL) },
					func(pool api.PoolStatus) { signal(t, pool.DaemonPID, syscall.SIGKILL) },
					func(pool api.PoolStatus) { signal(t, pool.DaemonPID, syscall.SIGSTOP) },
					func(pool api.PoolStatus) {
						n.Crash(harness.MPSD)
						signal(t, pool.DaemonPID, syscall.SIGKILL)
						n.Start(harness.MPSD)
					},
				} {
					n.Restart(harness.MPSD) // So that it has adopted the daemon, and knows the present server.
					before := n.AwaitReady().Pools[0]
					harm(before)
					awaitNewServer(n, before)
					assert.Contains(t, app.Must("gpu-client", "--alloc", "3Gi"), "mps=true")
					assert.Equal(t, 1, app.Exec("gpu-client", "--alloc", "5Gi").Code)
					assert.NotContains(t, app.Must("ls", "/run/nvidia-mps/0"), "control_privileged")
					assert.Zero(t, memoryOf(t, n, before.ServerPID), "the old server has gone")
				}
			})
		})
	}
}

func TestServerThatCannotStartIsExplained(t *testing.T) {
	onNode(t, harness.Options{GPUs: "rtx4090", Layout: "talos"}, func(t *testing.T, n *harness.Node) {
		for _, tc := range []struct{ stage, repair, want string }{
			{"gpusim fault server-fails 'out of cheese'", "gpusim clear", "out of cheese"},
			{"gpusim fault server-silent", "gpusim clear", "logged no cause"},
			{"mv /usr/local/bin/nvidia-cuda-mps-server /run", "mv /run/nvidia-cuda-mps-server /usr/local/bin",
				"nvidia-cuda-mps-server is not under"},
			{"gpusim fault server-hangs", "gpusim clear", "has not finished starting"},
		} {
			before := n.AwaitReady().Pools[0]
			n.Must("sh", "-c", tc.stage)
			signal(t, before.ServerPID, syscall.SIGKILL)
			n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Contains(c, status.Problem, tc.want) })
			awaitRefusal(n, smallPods(n), refusal.NotReady, tc.want)
			n.Must("sh", "-c", tc.repair)
			awaitNewServer(n, before)
		}
	})
}

func TestFaultEndsOnlyTheAffectedClients(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		busy := runClient(askingPod(n, "busy", "fraction=0.5"), "1Gi", "--endless", "--ignore-term")
		neighbour := runClient(askingPod(n, "neighbour", "fraction=0.5"), "1Gi")
		elsewhere := runClient(askingPod(n, "elsewhere", "fraction=0.5"), "1Gi")
		require.NotEqual(t, grantedGPUs(busy), grantedGPUs(elsewhere))

		n.AwaitGuarded(busy.PID())
		busy.Pod.Remove()
		const cause = `process "gpu-client" of pod "default/busy" died just before it`
		assert.Contains(t, neighbour.Wait().Stdout, cause)
		assert.Contains(t, n.Log(harness.MPSD), `default/busy\" died just before it`)
		assert.Regexp(t, `(?s)"default/busy" had died.*isolation: server`, awaitDiagnosis(n, 0, "fault-spread"))
		n.AwaitReady()
		askingPod(n, "next", "fraction=0.5").RunEventually(harness.Container{}).Must("gpu-client")
		requireUninterrupted(t, n, elsewhere)
	})
}

func TestFaultWithNoClientsIsRecoveredFrom(t *testing.T) {
	onNode(t, harness.Options{GPUs: "a30"}, func(_ *testing.T, n *harness.Node) {
		before := n.Status().Pools[0]
		n.Fault("server-fault")
		awaitNewServer(n, before)
		askingPod(n, "next", "fraction=0.5").RunEventually(harness.Container{}).Must("gpu-client")
	})
}

func TestFailedGPUTakesNoNewShares(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		gpus := n.Status().GPUs
		n.Fault("xid", "31", "--gpu", "2") // A program's own error.
		n.Fault("xid", "48", "--gpu", "0")
		n.Fault("gpu-lost", "--gpu", "1")
		awaitRefusal(n, smallPods(n, "uuid="+gpus[0].UUID), refusal.NotReady, "Xid 48")
		awaitRefusal(n, smallPods(n, "uuid="+gpus[1].UUID), refusal.NotReady, "does not answer")

		n.Kill(harness.MPSD)
		n.AwaitReady()
		app := askingPod(n, "web", "memory=1Gi").RunEventually(harness.Container{})
		assert.Equal(t, gpus[2].UUID, grantedGPUs(app))
		app.Must("gpu-client")
		app.Pod.Remove()

		n.Must("mpshare", "drain", "0")
		n.Must("mpshare", "drain", "--undo")
		askingPod(n, "repaired", "memory=1Gi", "uuid="+gpus[0].UUID).RunEventually(harness.Container{}).Must("gpu-client")
	})
}

func TestDriverThatArrivesLateOrIsReplaced(t *testing.T) {
	onNode(t, harness.Options{GPUs: "t4", NoDriver: true}, func(t *testing.T, n *harness.Node) {
		awaitRefusal(n, smallPods(n), refusal.NotReady, "no NVIDIA driver")
		assert.Contains(t, n.Must("mpshare", "status"), "no NVIDIA driver")
		mpsd := n.PID(harness.MPSD)

		n.InstallDriver("--cdi", "none")
		pod := smallPods(n)()
		pod.RunEventually(harness.Container{}).Must("gpu-client")
		pod.Remove()

		n.Must("gpusim", "install", "--force", "--cdi", "none", "--gpus", harness.Path("tests/nodes/rtx4090.yaml"))
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.EqualValues(c, "580.126.09", status.Driver) })
		smallPods(n)().RunEventually(harness.Container{}).Must("gpu-client")
		assert.Equal(t, mpsd, n.PID(harness.MPSD), "it needed no restart")
	})
}

func TestDriverThatDoesNotStartIsExplained(t *testing.T) {
	onNode(t, harness.Options{}, func(_ *testing.T, n *harness.Node) {
		for fault, want := range map[string]string{
			"not-loaded": "not loaded", "version-mismatch": "different versions", "no-device": "finds no GPU",
		} {
			n.Fault(fault)
			n.Restart(harness.MPSD)
			awaitRefusal(n, smallPods(n), refusal.NotReady, want)
			n.Must("gpusim", "clear")
			n.AwaitReady()
		}
	})
}

func TestProcessThatTookTheGPUWhileMPSWasDownIsEnded(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		app := smallPods(n)().Run(harness.Container{})
		before := n.Status().Pools[0]
		n.Crash(harness.MPSD)
		signal(t, before.DaemonPID, syscall.SIGKILL)
		signal(t, before.ServerPID, syscall.SIGKILL)
		n.Until("the server has gone", func() bool { return memoryOf(t, n, before.ServerPID) == 0 })
		spawnClient(n, app, "gpu-client")
		require.Contains(t, app.Logs(), "mps=false")
		// The daemon starts server after server for clients that keep trying, so there is always one that is starting.
		for range 24 {
			app.Spawn("until gpu-client >/dev/null 2>&1; do :; done")
		}
		n.Start(harness.MPSD)

		app.AwaitLog("started while MPS was down")
		awaitNewServer(n, before)
		assert.Contains(t, app.Must("gpu-client"), "mps=true")
	})
}

func TestSoundMPSIsKeptWhileItsFrontEndIsMissing(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		client := runClient(askingPod(n, "web", "memory=4Gi"), "1Gi")
		before := n.Status().Pools[0]
		n.Must("mv", "/usr/bin/nvidia-cuda-mps-control", "/usr/bin/away")
		awaitRefusal(n, smallPods(n), refusal.NotReady, "no such file")
		n.Restart(harness.MPSD)
		awaitRefusal(n, smallPods(n), refusal.NotReady, "nvidia-cuda-mps-control is not under")

		n.Must("mv", "/usr/bin/away", "/usr/bin/nvidia-cuda-mps-control")
		assert.Equal(t, before, n.AwaitReady().Pools[0])
		requireUninterrupted(t, n, client)
	})
}

func TestDriverReplacedUnderAShareTakesNoNewOnes(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		client := runClient(askingPod(n, "web", "memory=4Gi"), "1Gi")
		n.Must("sh", "-c", "cd /usr/lib/$(uname -m)-linux-gnu && cp -L libnvidia-ml.so.1 libnvidia-ml.so.999.1 && "+
			"ln -sf libnvidia-ml.so.999.1 libnvidia-ml.so.1")
		awaitRefusal(n, smallPods(n), refusal.NotReady, "files have changed")
		awaitDiagnosis(n, 1, "gpu-not-ready", "node-not-ready")
		requireUninterrupted(t, n, client)
		client.Pod.Remove()
		smallPods(n)().RunEventually(harness.Container{}).Must("gpu-client")
	})
}

func TestMPSLogIsCapped(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		log := n.Status().Pools[0].Log
		file, err := os.OpenFile(log, os.O_WRONLY|os.O_APPEND, 0)
		require.NoError(t, err)
		_, err = file.WriteString(strings.Repeat("noise\n", 1<<19))
		require.NoError(t, err)
		require.NoError(t, file.Close())

		n.Until("the log has been cut", func() bool {
			info, err := os.Stat(log)
			return err == nil && info.Size() < 1<<20
		})
		smallPods(n)().Run(harness.Container{}).Must("gpu-client")
	})
}
