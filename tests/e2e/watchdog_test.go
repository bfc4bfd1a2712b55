//go:build node

package e2e

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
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

// workerPool is a script that keeps 12 workers going, and replaces each that ends.
func workerPool(flags string) string {
	return "for i in $(seq 12); do while :; do gpu-client --alloc 1Gi --hold 10m " + flags + " || sleep 0.1; done & done; wait"
}

func TestAWorkerPoolThatKeepsOverrunningIsStopped(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		gpus := n.Status().GPUs
		var large, small []*harness.Sandbox
		for _, g := range gpus[:2] {
			large = append(large, askingPod(n, "", "memory=20Gi", "uuid="+g.UUID))
			small = append(small, askingPod(n, "", "memory=2Gi", "uuid="+g.UUID))
		}
		neighbours := []*harness.Instance{runClient(large[0], "1Gi"), runClient(large[1], "1Gi")}
		pool := small[0].Run(harness.Container{Command: []string{"sh", "-c", workerPool("--busy")}})
		once := small[1].Run(harness.Container{})
		once.Spawn("for i in $(seq 6); do gpu-client --alloc 1500Mi --hold 10m & done; wait")

		stopped := pool.Wait()
		assert.Equal(t, 128+int(syscall.SIGKILL), stopped.Code)
		assert.Contains(t, stopped.Stdout, "mpshare: overrun: stopping this container, as it went over its share 3 times")
		n.Until("five of the six have been ended", func() bool { return strings.Count(once.Logs(), "ended process") == 5 })
		awaitWatchdogPolls(t, n)
		assert.True(t, once.Running(), "one burst doesn't stop a container")
		for _, neighbour := range neighbours {
			neighbour.Must("gpu-client", "--alloc", "18Gi")
			requireUninterrupted(t, n, neighbour)
		}
		assert.NotContains(t, n.Log(harness.MPSD), "fatal GPU fault")
		small[0].Run(harness.Container{}).Must("gpu-client")
	})
}

func TestACommandThatKeepsOverrunningIsStopped(t *testing.T) {
	onNode(t, harness.Options{Config: "enforcement: strict"}, func(t *testing.T, n *harness.Node) {
		installHostClient(n)
		stopped := n.Exec("mpshare", inShare("sh", "-c", workerPool(""))...)
		assert.NotZero(t, stopped.Code)
		assert.Contains(t, stopped.Stderr, "stopping this container")
		n.AwaitHolders()
		assert.Equal(t, 1, n.Exec("pgrep", "-f", "gpu-client --alloc").Code, "no worker or loop is left")
	})
}

func TestANewShareStartsOnlyOnceItsRoomIsFree(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		for range 3 {
			greedy := askingPod(n, "greedy", "memory=2Gi").Run(harness.Container{})
			spawnClient(n, greedy, unlimited+" --alloc 12Gi")
			late := askingPod(n, "late", "memory=12Gi").Run(harness.Container{Command: []string{"gpu-client", "--alloc", "11Gi"}})
			result := late.Wait()
			require.Zero(t, result.Code, result)
			greedy.AwaitLog("other shares have booked that room")
			greedy.Pod.Remove()
			late.Pod.Remove()
		}
	})
}

func TestClientSlots(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		gpus := n.Status().GPUs
		open48 := func(gpu int) *harness.Instance {
			app := askingPod(n, "", "memory=16Gi", "compute=10", "uuid="+gpus[gpu].UUID).Run(harness.Container{})
			app.Spawn("for i in $(seq 48); do gpu-client --hold inf & done; wait")
			return app
		}
		full := open48(0)
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Equal(c, 48, status.GPUs[0].Clients) })
		elsewhere := smallPods(n)().Run(harness.Container{})
		assert.Equal(t, gpus[1].UUID, grantedGPUs(elsewhere))
		_, err := smallPods(n, "uuid="+gpus[0].UUID)().TryCreate(harness.Container{})
		harness.RequireRefused(t, err, refusal.NoCapacity, "48 MPS clients")
		manifest := fmt.Sprintf("{apiVersion: v1, kind: Pod, spec: {containers: [{name: app}]},\n"+
			"metadata: {name: small, annotations: {mpshare.dev/memory: 1Gi, mpshare.dev/uuid: %s}}}", gpus[0].UUID)
		assert.Contains(t, n.ExecInput(manifest, "mpshare", "plan", "-").Output(), "48 MPS clients")
		assert.NotContains(t, full.Logs(), "mpshare:")

		open48(1).AwaitLog("mpshare: clients: ended process")
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Equal(c, 47, status.GPUs[1].Clients) })
		elsewhere.Must("gpu-client")
	})
}

func TestASiblingIsEndedWhenAProcessCannotBeKilled(t *testing.T) {
	onNode(t, harness.Options{Config: "enforcement: report"}, func(t *testing.T, n *harness.Node) {
		pod := askingPod(n, "greedy", "memory=1Gi")
		sibling, paused := pod.Run(harness.Container{}), pod.Run(harness.Container{Name: "paused"})
		spawnClient(n, sibling, unlimited+" --alloc 2Gi")
		spawnClient(n, paused, unlimited+" --alloc 2Gi")
		n.Must("ctr", "--namespace=k8s.io", "task", "pause", paused.ID)

		n.Reconfigure("enforcement: strict")
		sibling.AwaitLog("enforcement is strict")
		n.Must("ctr", "--namespace=k8s.io", "task", "resume", paused.ID)
		awaitUse(n, "greedy", 0)
	})
}

func TestAConfigChangeEndsNoHarmlessOverrun(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		greedy := askingPod(n, "greedy", "memory=2Gi").Run(harness.Container{})
		spawnClient(n, greedy, unlimited+" --alloc 12Gi")
		for _, changed := range []string{"reserveMemory: 16Gi", "reserveMemory: 21Gi", `gpus: ["1"]`} {
			n.Reconfigure(changed)
			awaitWatchdogPolls(t, n)
			assert.Empty(t, n.Status().Ended, changed)
		}
	})
}

func TestAGPUThatCannotBeMeasuredKeepsItsFiguresAndHoldsUpNoOther(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4", Config: "enforcement: strict\nplacement: spread"}, func(t *testing.T, n *harness.Node) {
		runClient(askingPod(n, "sound", "memory=4Gi"), "1Gi")
		greedy := askingPod(n, "greedy", "memory=1Gi").Run(harness.Container{})
		hostClient(t, n, "--graphics", "--alloc", "2Gi")
		before := n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Len(c, status.GPUs[0].Outsiders, 1) }).GPUs[0]

		n.Fault("nvml-hangs", "--gpu", "0")
		greedy.Spawn(unlimited + " --alloc 2Gi --hold inf")
		greedy.AwaitLog("enforcement is strict")
		after := n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.NotZero(c, status.GPUs[0].StaleSince) }).GPUs[0]
		assert.Equal(t, before.UsedMiB, after.UsedMiB)
		assert.Equal(t, before.Foreign, after.Foreign)
	})
}

// A FUSE mount whose server never answers blocks even fstat.
func TestAStderrOnAStalledMountHoldsUpNothing(t *testing.T) {
	onNode(t, harness.Options{Config: "enforcement: strict"}, func(t *testing.T, n *harness.Node) {
		installHostClient(n)
		n.Must("mknod", "/dev/fuse", "c", "10", "229") // A test node has a /dev of its own.
		server, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
		require.NoError(t, err, "this test needs FUSE; run `modprobe fuse`")
		defer server.Close()
		dir := t.TempDir()
		require.NoError(t, unix.Mount("stalled", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", server.Fd())))
		defer func() { assert.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) }()
		fd, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
		require.NoError(t, err)
		stalled := os.NewFile(uintptr(fd), dir)
		defer stalled.Close()

		// The share's first process is the one whose standard error mpsd writes to.
		first := exec.CommandContext(t.Context(), "sh", "-c", "read -r go; gpu-client --graphics --alloc 2Gi --hold inf; read -r end")
		input, err := first.StdinPipe()
		require.NoError(t, err)
		first.Stderr = stalled
		require.NoError(t, first.Start())
		t.Cleanup(func() { _ = first.Wait() })
		holder := api.Holder{Kind: api.KindProcess, ID: "stalled", Name: "stalled"}
		grant, err := n.API.Book(t.Context(), api.BookRequest{Holder: holder, Annotations: harness.Ask("memory=1Gi")})
		require.NoError(t, err)
		container := api.Container{PID: first.Process.Pid, GPUs: grant.GPUs}
		require.NoError(t, n.API.Admit(t.Context(), api.AdmitRequest{Holder: holder.Key(), Container: container}))

		_, err = io.WriteString(input, "\n")
		require.NoError(t, err)
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Len(c, status.Ended, 1) })
		awaitUse(n, "stalled", 0)
	})
}
