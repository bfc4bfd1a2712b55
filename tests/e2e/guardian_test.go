//go:build node

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
	"mpshare.dev/mpshare/tests/simulator"
)

// deadClients lists the processes that have ended, and whose memory the simulated driver still holds.
func deadClients(t *testing.T, n *harness.Node) (pids []int) {
	t.Helper()
	for _, gpu := range driverState(t, n).GPUs {
		for _, p := range gpu.Processes {
			if p.Dead {
				pids = append(pids, p.PID)
			}
		}
	}
	return pids
}

func awaitRelease(t *testing.T, n *harness.Node, pid int) {
	t.Helper()
	n.Until("the client's memory is free", func() bool { return memoryOf(t, n, pid) == 0 })
}

func runGuarded(n *harness.Node, pod *harness.Sandbox, alloc string, flags ...string) (*harness.Instance, int) {
	app := runClient(pod, alloc, flags...)
	n.AwaitGuarded(app.PID())
	return app, app.PID()
}

func TestDeletingABusyPodHarmsItsNeighbourOnlyWithNoGuardian(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		neighbour := runClient(askingPod(n, "neighbour", "memory=4Gi"), "1Gi", "--endless")
		busy, pid := runGuarded(n, askingPod(n, "busy", "memory=4Gi"), "1Gi", "--busy")
		assert.Regexp(t, `ok +neighbours +the guardian has 2 clients`, n.Must("mpshare", "doctor"))
		busy.Pod.Remove()
		awaitRelease(t, n, pid)
		require.Zero(t, driverState(t, n).ServerFaults)
		requireUninterrupted(t, n, neighbour)

		n.Reconfigure("guardianHold: 0s")
		n.AwaitReady()
		n.Until("the earlier guardian has gone", func() bool { return len(harness.Guardians()) == 0 })
		runClient(askingPod(n, "unguarded", "memory=4Gi"), "1Gi", "--busy").Pod.Remove()
		assert.Contains(t, neighbour.Wait().Stdout, "mpshare: fault: ")
	})
}

func TestTheGuardianOutlivesMpsdAndIsReplaced(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		neighbour := runClient(askingPod(n, "neighbour", "memory=2Gi"), "1Gi", "--endless")
		var pids []int
		for i := range 3 {
			_, pid := runGuarded(n, askingPod(n, fmt.Sprint("busy-", i), "memory=2Gi"), "1Gi", "--busy")
			pids = append(pids, pid)
		}
		dies := func(pid int) {
			signal(t, pid, syscall.SIGKILL)
			awaitRelease(t, n, pid)
			require.Zero(t, driverState(t, n).ServerFaults)
		}
		n.Crash(harness.MPSD)
		dies(pids[0])

		n.Start(harness.MPSD)
		n.AwaitGuarded(pids[1])
		n.Until("the earlier guardian has gone", func() bool { return len(harness.Guardians()) == 1 })
		dies(pids[1])

		killed := n.Status().Guardian.PID
		signal(t, killed, syscall.SIGKILL)
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
			assert.NotContains(c, []int{0, killed}, status.Guardian.PID)
		})
		n.AwaitGuarded(pids[2])
		dies(pids[2])

		frozen := n.Status().Guardian.PID
		signal(t, frozen, syscall.SIGSTOP)
		n.Until("a frozen guardian has been replaced", func() bool { return !slices.Contains(harness.Guardians(), frozen) })
		requireUninterrupted(t, n, neighbour)

		n.Must("mpshare", "drain", "--timeout", "0s", "--force")
		assert.Empty(t, driverState(t, n).Holders)
		n.Until("no guardian is left", func() bool { return len(harness.Guardians()) == 0 })
	})
}

func TestADeadClientsMemoryIsWaitedForAndEndsNobody(t *testing.T) {
	onNode(t, harness.Options{Config: "enforcement: strict\nguardianHold: 5s"}, func(t *testing.T, n *harness.Node) {
		neighbour := runClient(askingPod(n, "neighbour", "fraction=0.5"), "6Gi", "--endless")
		pod := askingPod(n, "crashing", "fraction=0.5")
		_, pid := runGuarded(n, pod, "6Gi", "--busy")
		signal(t, pid, syscall.SIGKILL)
		n.Until("it is held", func() bool { return slices.Contains(deadClients(t, n), pid) })
		_, pid = runGuarded(n, pod, "6Gi", "--busy") // It would fail to allocate, had its gate not waited.

		pod.Remove()
		app := askingPod(n, "next", "fraction=0.5").Run(harness.Container{})
		assert.Zero(t, memoryOf(t, n, pid))

		spawnClient(n, app, "gpu-client --busy --alloc 3Gi")
		processes := driverState(t, n).GPUs[0].Processes
		worker := slices.MaxFunc(processes, func(a, b simulator.Process) int { return a.PID - b.PID }).PID
		n.AwaitGuarded(worker)
		signal(t, worker, syscall.SIGKILL)
		spawnClient(n, app, "gpu-client --alloc 4500Mi") // With the dead worker's memory, the share is over its booking.
		awaitRelease(t, n, worker)
		assert.Empty(t, n.Status().Ended)
		requireUninterrupted(t, n, neighbour)
	})
}

func TestAnIdleCardEndsTheHold(t *testing.T) {
	onNode(t, harness.Options{Config: "guardianHold: 60s"}, func(t *testing.T, n *harness.Node) {
		app, pid := runGuarded(n, askingPod(n, "busy", "memory=4Gi"), "1Gi", "--busy")
		runClient(askingPod(n, "idle", "memory=4Gi"), "1Gi")
		guardian := n.Status().Guardian.PID
		app.Stop()
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Equal(c, 1, status.Guardian.Clients) })
		awaitRelease(t, n, pid)
		assert.Zero(t, driverState(t, n).ServerFaults)
		assert.Equal(t, guardian, n.Status().Guardian.PID)
	})
}

func TestAScriptRunsOneProgramAfterAnotherOnAFullBusyCard(t *testing.T) {
	onNode(t, harness.Options{Config: "guardianHold: 60s"}, func(t *testing.T, n *harness.Node) {
		runClient(askingPod(n, "neighbour", "fraction=0.5"), "1Gi", "--fill", "--endless")
		app := askingPod(n, "script", "fraction=0.5").Run(harness.Container{})
		const program = "gpu-client --alloc 6Gi --fill --busy --hold 500ms"
		assert.Equal(t, 5, strings.Count(app.Must("sh", "-ec", "for i in 1 2 3 4 5; do "+program+"; done"), "free=0Mi"))

		if kernelKeepsExitStatus(t) { // The pause stands for the time that a real CUDA program takes to start.
			app.Must("sh", "-ec", "for i in 1 2 3; do "+program+" --keep-context; sleep 2; done")
		}
		assert.Zero(t, driverState(t, n).ServerFaults)
	})
}

func kernelKeepsExitStatus(t *testing.T) bool {
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	require.NoError(t, err)
	var major, minor int
	_, err = fmt.Sscanf(string(release), "%d.%d", &major, &minor)
	require.NoError(t, err)
	return major > 6 || major == 6 && minor >= 15
}

func TestMemoryThatAnOverrunnersChildKeepsIsTakenBack(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		sound := askingPod(n, "sound", "memory=12Gi").Run(harness.Container{})
		greedy := askingPod(n, "greedy", "memory=2Gi").Run(harness.Container{})
		// MPS can't stop its work, so the kill leaves the context to the child.
		n.Must("sh", "-c", "rm /run/mpshare/pools/*/own/control*")
		greedy.Spawn("env -u CUDA_MPS_PINNED_DEVICE_MEM_LIMIT gpu-client --alloc 10Gi --fork --hold inf")
		assert.Contains(t, greedy.Wait().Stdout, "its children keep its GPU memory")
		n.Eventually(func(c *assert.CollectT) { assert.Zero(c, sound.Exec("gpu-client", "--alloc", "11Gi").Code) })
	})
}

func TestTheCanaryFindsAWedgedServer(t *testing.T) {
	for step, shares := range map[string]string{"connect": "fraction=0.5", "context": "memory=4Gi"} { // The first fills the card.
		t.Run(step, func(t *testing.T) {
			onNode(t, harness.Options{GPUs: "h200"}, func(t *testing.T, n *harness.Node) {
				before := n.Status().Pools[0]
				neighbour := runClient(askingPod(n, "neighbour", shares), "1Gi")
				killed, _ := runGuarded(n, askingPod(n, "killed", shares), "1Gi", "--busy")
				n.Fault("server-wedged", step)
				killed.Stop()
				assert.Regexp(t, `mpshare: fault: .*has stopped serving.*"default/killed" died just before it`, neighbour.Wait().Stdout)
				awaitNewServer(n, before)
				runClient(killed.Pod, "1Gi")
			})
		})
	}
}

// On this driver, a server that admits nobody may only have a client of another uid waiting.
func TestAServerThatOnlyHangsKeepsItsClients(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		before := n.Status().Pools[0]
		app := runClient(askingPod(n, "running", "memory=4Gi"), "1Gi")
		n.Fault("server-wedged", "connect")
		n.Kill(harness.MPSD) // The next one runs the canary soon after its start.
		assert.Contains(t, awaitDiagnosis(n, 1, "mps-server-wedged"), "keeps new clients waiting")
		requireUninterrupted(t, n, app)

		app.Stop()
		awaitNewServer(n, before)
		runClient(app.Pod, "1Gi")
	})
}
