//go:build node

package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/tests/harness"
)

const (
	unlimited      = "env -u CUDA_MPS_PINNED_DEVICE_MEM_LIMIT gpu-client"
	overrunWarning = "uses more memory than it booked"
)

// What NVML counts for a simulated client beside its allocations: a context, which grows with the SMs, and the excess.
const (
	t4ClientMiB          = 175 + nvmlExcessMiB
	halfT4ClientMiB      = 101 + nvmlExcessMiB
	halfRTX4090ClientMiB = 263 + nvmlExcessMiB
)

// awaitUse waits until the watchdog has seen a pod use this much.
func awaitUse(n *harness.Node, pod string, used size.MiB) api.Status {
	return n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
		require.NotEmpty(c, shareOf(status, pod).Slices)
		assert.Equal(c, &used, shareOf(status, pod).Slices[0].UsedMiB)
	})
}

// awaitWatchdogPolls returns once the watchdog has polled twice more, and so has acted on all that was there before.
func awaitWatchdogPolls(t *testing.T, n *harness.Node) {
	t.Helper()
	pid, end := hostClient(t, n, "--graphics", "--alloc", "16Mi")
	outsiders := func(status api.Status) (pids []int) {
		for _, outsider := range status.GPUs[0].Outsiders {
			pids = append(pids, outsider.PID)
		}
		return pids
	}
	n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Contains(c, outsiders(status), pid) })
	end()
	n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.NotContains(c, outsiders(status), pid) })
}

func TestOverrunIntoANeighboursBookingIsEnded(t *testing.T) {
	onNode(t, harness.Options{GPUs: "rtx4090"}, func(t *testing.T, n *harness.Node) {
		neighbour := runClient(askingPod(n, "neighbour", "fraction=0.5"), "724Mi")
		for _, tc := range []struct {
			name   string
			within []string
			over   string
			left   size.MiB
		}{
			{"it unsets its limit", nil, unlimited + " --busy --alloc 20Gi", 0},
			{
				"three processes each stay under it", []string{"gpu-client --alloc 5Gi", "gpu-client --alloc 5Gi"},
				"gpu-client --busy --alloc 5Gi", 2 * (5120 + halfRTX4090ClientMiB),
			},
			{"it uses Vulkan", nil, "gpu-client --graphics --alloc 20Gi", 0},
		} {
			n.Subtest(tc.name, func(t *testing.T, n *harness.Node) {
				greedy := askingPod(n, "greedy", "fraction=0.5").Run(harness.Container{})
				for _, command := range tc.within {
					spawnClient(n, greedy, command)
				}
				greedy.Spawn(tc.over + " --hold inf")
				greedy.AwaitLog(`mpshare: overrun: ended process "gpu-client"`)

				status := awaitUse(n, "greedy", tc.left)
				assert.Equal(t, 1, shareOf(status, "greedy").Overruns)
				assert.Contains(t, n.Must("mpshare", "status"), "but booked 12218Mi")
				assert.True(t, greedy.Running(), "only the process is ended")
				neighbour.Must("gpu-client", "--alloc", "10968Mi") // All the rest of its 12218Mi.
				requireUninterrupted(t, n, neighbour)
				greedy.Pod.Remove()
			})
		}
		assert.Len(t, n.Status().Ended, 3)
	})
}

func TestProtectLeavesAnOverrunUntilItsRoomIsBooked(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		// The containers of a pod's share count together.
		pod := askingPod(n, "greedy", "memory=6Gi")
		first := runClient(pod, "5Gi")
		second := pod.Run(harness.Container{Name: "second", Command: []string{"gpu-client", "--alloc", "5Gi", "--hold", "inf"}})
		awaitUse(n, "greedy", 2*(5120+t4ClientMiB))
		askingPod(n, "small", "memory=4Gi").Run(harness.Container{})
		awaitWatchdogPolls(t, n)
		requireUninterrupted(t, n, second)

		askingPod(n, "late", "memory=4Gi").Run(harness.Container{})
		assert.Contains(t, second.Wait().Stdout, "other shares have booked that room")
		awaitWatchdogPolls(t, n)
		requireUninterrupted(t, n, first)
	})
}

func TestEnforcementModes(t *testing.T) {
	onNode(t, harness.Options{Config: "enforcement: report"}, func(t *testing.T, n *harness.Node) {
		neighbour := askingPod(n, "neighbour", "fraction=0.5")
		neighbour.Run(harness.Container{})
		greedy := askingPod(n, "greedy", "fraction=0.5").Run(harness.Container{})
		spawnClient(n, greedy, unlimited+" --alloc 10Gi")
		awaitUse(n, "greedy", 10240+halfT4ClientMiB)
		awaitWatchdogPolls(t, n)
		assert.Empty(t, awaitUse(n, "greedy", 10240+halfT4ClientMiB).Ended)
		assert.Contains(t, n.Log(harness.MPSD), overrunWarning)

		neighbour.Remove()
		n.Fault("process-memory-unknown")
		n.Reconfigure("enforcement: strict")
		awaitWatchdogPolls(t, n)
		status := n.Status()
		assert.Empty(t, status.Ended, "unknown use ends nobody")
		assert.Nil(t, shareOf(status, "greedy").Slices[0].UsedMiB)

		n.Must("gpusim", "clear")
		greedy.AwaitLog("enforcement is strict")
		awaitUse(n, "greedy", 0)
	})
}

// Under cgroup v1, not even SIGKILL ends a process in a paused container.
func TestAProcessThatCannotBeKilledShieldsNoOther(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4", Config: "enforcement: report\nplacement: spread"}, func(t *testing.T, n *harness.Node) {
		paused := askingPod(n, "paused", "memory=1Gi").Run(harness.Container{})
		greedy := askingPod(n, "greedy", "memory=1Gi").Run(harness.Container{})
		spawnClient(n, paused, unlimited+" --alloc 2Gi")
		spawnClient(n, greedy, unlimited+" --alloc 2Gi")
		n.Must("ctr", "--namespace=k8s.io", "task", "pause", paused.ID)

		n.Reconfigure("enforcement: strict")
		greedy.AwaitLog("enforcement is strict")
		n.Must("ctr", "--namespace=k8s.io", "task", "resume", paused.ID)
		awaitUse(n, "paused", 0)
	})
}
