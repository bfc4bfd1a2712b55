//go:build node

package e2e

import (
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
)

// awaitShownEverywhere waits until status, doctor, /readyz and the metrics all show a problem, with these words of its cause.
func awaitShownEverywhere(n *harness.Node, readyz int, code, words string) {
	n.Eventually(func(c *assert.CollectT) {
		assert.Contains(c, n.Exec("mpshare", "status").Stdout, words)
		doctor := n.Exec("mpshare", "doctor").Stdout
		assert.Contains(c, doctor, code)
		assert.Contains(c, doctor, words)
		status, body := httpGet(c, mpsdURL+"/readyz")
		assert.Equal(c, readyz, status)
		assert.Contains(c, body, code+": ")
		assert.Contains(c, body, words)
		_, metrics := httpGet(c, mpsdURL+"/metrics")
		assert.Contains(c, metrics, `mpshare_problem{code="`+code+`"`)
	})
}

func awaitNoProblem(n *harness.Node) {
	n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
		assert.True(c, status.Ready, status.Problem)
		assert.Empty(c, status.AllFindings())
	})
}

func TestGPUThatCannotBeMeasuredIsNotReady(t *testing.T) {
	for fault, want := range map[string]struct{ code, words string }{
		"nvml-hangs":         {"driver-hung", "a call to NVML has not returned"},
		"process-list-fails": {"gpu-unmeasured", "its processes can't be listed"},
	} {
		t.Run(fault, func(t *testing.T) {
			onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
				gpus := n.Status().GPUs
				client := runClient(askingPod(n, "web", "memory=4Gi", "uuid="+gpus[1].UUID), "1Gi")
				n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Equal(c, 1, status.GPUs[1].Clients) })

				n.Fault(fault, "--gpu", "1")
				awaitShownEverywhere(n, http.StatusOK, want.code, want.words)
				awaitRefusal(n, smallPods(n, "uuid="+gpus[1].UUID), refusal.NotReady, want.words)
				n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
					assert.Equal(c, []bool{true, false, true, true}, readiness(status))
					assert.NotZero(c, status.GPUs[1].StaleSince)
					assert.Zero(c, status.GPUs[0].StaleSince)
				})
				assert.Contains(t, n.Must("mpshare", "status"), "GPU 1: its figures are old")
				assert.Contains(t, n.Log(harness.MPSD), want.words)
				requireShareStarts(t, n).Pod.Remove()

				n.Must("gpusim", "clear")
				awaitNoProblem(n)
				requireUninterrupted(t, n, client)
			})
		})
	}
}

func TestDriverThatHangsClosesTheNodeAndTakesADrain(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		client := runClient(askingPod(n, "web", "memory=4Gi"), "1Gi")
		n.Fault("nvml-hangs")
		n.Must("mpshare", "drain", "--no-wait", "3")
		assert.Contains(t, n.Must("cat", "/run/mpshare/node.json"), `"drained":["GPU-`)
		awaitShownEverywhere(n, http.StatusServiceUnavailable, "driver-hung", "the driver does not answer")
		status, _ := httpGet(t, mpsdURL+"/healthz")
		assert.Equal(t, http.StatusOK, status, "a restart would not cure it")

		n.Restart(harness.MPSD)
		awaitRefusal(n, smallPods(n), refusal.NotReady, "the driver does not answer")
		n.Must("gpusim", "clear")
		n.Must("mpshare", "drain", "--undo")
		awaitNoProblem(n)
		requireShareStarts(t, n)
		requireUninterrupted(t, n, client)
	})
}

func TestComputeModeThatWasResetIsSetAgain(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		n.Fault("mode-reset")
		awaitShownEverywhere(n, http.StatusOK, "compute-mode-reset", "something reset its compute mode")
		assert.Equal(t, []string{"EXCLUSIVE_PROCESS"}, computeModes(t, n))

		n.Fault("mode-refused")
		n.Fault("mode-reset")
		awaitShownEverywhere(n, http.StatusOK, "compute-mode", "refused EXCLUSIVE_PROCESS")
		assert.False(t, n.Status().GPUs[0].Exclusive)
		n.Must("gpusim", "clear")
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.True(c, status.GPUs[0].Exclusive) })
	})
}

func TestStateDirectoryThatIsRemovedComesBack(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		client := runClient(askingPod(n, "web", "memory=4Gi"), "1Gi")
		mpsd, pool := n.PID(harness.MPSD), n.Status().Pools[0]
		n.Exec("rm", "-rf", "/run/mpshare") // It fails on the mounts there.
		require.NoFileExists(t, pipeDir+"/control")

		awaitShownEverywhere(n, http.StatusServiceUnavailable, "mps-not-ready", "kept for the sake of its running clients")
		awaitRefusal(n, smallPods(n), refusal.NotReady, "can't be reached")
		assert.Equal(t, mpsd, n.PID(harness.MPSD))
		assert.FileExists(t, "/run/mpshare/node.json")
		n.Restart(harness.MPSD)
		awaitRefusal(n, smallPods(n), refusal.NotReady, "kept for the sake of its running clients")
		requireUninterrupted(t, n, client)

		client.Pod.Remove()
		awaitNewServer(n, pool)
		requireShareStarts(t, n).Pod.Remove()
		n.Must("mpshare", "drain")
		assert.NotContains(t, computeModes(t, n), "EXCLUSIVE_PROCESS", "the modes to put back were not lost")
	})
}

func TestSocketThatCannotBeMadeAgainFailsBothProbes(t *testing.T) {
	onNode(t, harness.Options{}, func(_ *testing.T, n *harness.Node) {
		n.Freeze(harness.MPSD)
		n.Must("sh", "-c", "rm /run/mpshare/mpsd.sock && mkdir -p /run/mpshare/mpsd.sock/in-the-way")
		n.Thaw(harness.MPSD)
		for _, probe := range []string{"/healthz", "/readyz"} {
			n.Eventually(func(c *assert.CollectT) {
				status, body := httpGet(c, mpsdURL+probe)
				assert.Equal(c, http.StatusServiceUnavailable, status)
				assert.Contains(c, body, "socket has gone")
			})
		}
		n.Must("rm", "-r", "/run/mpshare/mpsd.sock")
		awaitNoProblem(n)
	})
}

func TestFullRunIsNamedEverywhere(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		n.Must("mount", "-o", "remount,size=64m", "/run")
		n.Exec("sh", "-c", "cat /dev/zero >/run/filler")
		awaitShownEverywhere(n, http.StatusServiceUnavailable, "state-unwritable", "no space left on device")
		assert.Contains(t, n.Exec("mpshare", "drain").Stderr, "no space left on device")
		n.Must("rm", "/run/filler")
		awaitNoProblem(n)
		requireShareStarts(t, n)
	})
}

func TestFullSharedShmIsNamedEverywhere(t *testing.T) {
	onNode(t, harness.Options{GPUs: "t4"}, func(t *testing.T, n *harness.Node) {
		n.Must("mount", "-o", "remount,size=32m", "/run/mpshare/shm")
		older := runClient(askingPod(n, "older", "memory=2Gi"), "1Gi")
		filler := smallPods(n)().Run(harness.Container{})
		filler.Must("sh", "-c", "head -c 31000000 /dev/zero >/dev/shm/most")
		awaitShownEverywhere(n, http.StatusOK, "shared-shm-full", "over 90% full")
		filler.Exec("sh", "-c", "cat /dev/zero >/dev/shm/rest")
		filler.Pod.Remove()
		awaitShownEverywhere(n, http.StatusServiceUnavailable, "shared-shm-full", "/run/mpshare/shm on the node, is full")
		_, metrics := httpGet(t, mpsdURL+"/metrics")
		assert.Contains(t, metrics, "mpshare_shared_shm_used_bytes 3.3554432e+07")

		n.Must("rm", "/run/mpshare/shm/most")
		awaitNoProblem(n)
		requireUninterrupted(t, n, older)
	})
}

func TestDrainAppliesNoConfig(t *testing.T) {
	onNode(t, harness.Options{Config: "placement: spread"}, func(t *testing.T, n *harness.Node) {
		for _, edit := range []string{"placement: pack", "placment: spread"} {
			writeNodeFile(t, "/etc/mpshare/config.yaml", edit)
			n.Must("mpshare", "drain")
			n.Must("mpshare", "drain", "--undo")
			assert.EqualValues(t, "spread", n.AwaitReady().Config.Placement)
			requireShareStarts(t, n).Pod.Remove()
		}
	})
}

func TestBrokenConfigLeavesRunningSharesEnforced(t *testing.T) {
	onNode(t, harness.Options{Config: "enforcement: strict"}, func(t *testing.T, n *harness.Node) {
		client := runClient(askingPod(n, "web", "memory=2Gi"), "1Gi")
		writeNodeFile(t, "/etc/mpshare/config.yaml", "placment: spread")
		n.Restart(harness.MPSD)
		awaitShownEverywhere(n, http.StatusOK, "config-invalid", "placment")

		client.Spawn("gpu-client --alloc 1500Mi --hold inf")
		client.AwaitLog("enforcement is strict")
		requireUninterrupted(t, n, client)
	})
}

func TestPoolsComeBackAsTheyWere(t *testing.T) {
	for _, config := range []string{"pools: per-gpu", "gpus: [1, 2]"} {
		t.Run(config, func(t *testing.T) {
			onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
				app := askingPod(n, "web", "memory=4Gi").Run(harness.Container{})
				before := n.Status().Pools[0]
				writeNodeFile(t, "/etc/mpshare/config.yaml", config)
				n.Stop(harness.MPSD)
				signal(t, before.DaemonPID, syscall.SIGKILL)
				signal(t, before.ServerPID, syscall.SIGKILL)
				n.Start(harness.MPSD)

				assert.Equal(t, before.GPUs, awaitNewServer(n, before).GPUs)
				assert.Contains(t, app.Must("gpu-client", "--alloc", "3Gi"), "mps=true")
				app.Pod.Remove()
				n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
					require.True(c, status.Ready)
					assert.False(c, slices.Equal(before.GPUs, status.Pools[0].GPUs), "the new config applies once the pool is empty")
				})
			})
		})
	}
}

func TestDaemonThatMissesItsDeadlinesIsKeptForItsClients(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		client := runClient(askingPod(n, "web", "memory=4Gi"), "1Gi")
		before := n.Status().Pools[0]
		// The front end stalls, as under memory pressure, while the daemon itself is sound.
		const frontEnd = "/usr/bin/nvidia-cuda-mps-control"
		require.NoError(t, os.Rename(frontEnd, frontEnd+".real"))
		replaceFile(t, frontEnd, "#!/bin/sh\nexec sleep 1000\n")
		awaitRefusal(n, smallPods(n), refusal.NotReady, "did not answer in time, and is kept")
		require.NoError(t, os.Rename(frontEnd+".real", frontEnd))
		assert.Equal(t, before, n.AwaitReady().Pools[0])

		signal(t, before.DaemonPID, syscall.SIGSTOP)
		n.Until("mpsd has seen it", func() bool { return strings.Count(n.Log(harness.MPSD), "and is kept") >= 2 })
		assert.Equal(t, before, n.AwaitReady().Pools[0])
		requireUninterrupted(t, n, client)
	})
}
