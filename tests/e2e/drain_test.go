//go:build node

package e2e

import (
	"os/exec"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
)

const (
	exclusiveMode = "EXCLUSIVE_PROCESS"
	defaultMode   = "DEFAULT"
)

func TestDrainForADriverUpgrade(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4", Layout: "operator"}, func(t *testing.T, n *harness.Node) {
		client := runClient(askingPod(n, "web", "memory=4Gi"), "1Gi")
		require.Equal(t, []string{exclusiveMode, exclusiveMode, exclusiveMode, exclusiveMode}, computeModes(t, n))

		waited := n.Exec("mpshare", "drain", "--timeout", "100ms")
		assert.Equal(t, 1, waited.Code)
		assert.Contains(t, waited.Stdout, `Waiting for pod "default/web"`)
		assert.Contains(t, waited.Stderr, `still held by pod "default/web"`)
		n.Kill(harness.MPSD)
		awaitRefusal(n, smallPods(n), refusal.Draining)
		requireUninterrupted(t, n, client)
		client.Pod.RunEventually(harness.Container{Name: "restarted"}).Must("gpu-client")

		client.Pod.Remove()
		n.Must("mpshare", "drain")
		assert.Empty(t, driverState(t, n).Holders)
		assert.NotContains(t, n.Must("cat", "/proc/"+strconv.Itoa(n.PID(harness.MPSD))+"/maps"), "libnvidia")
		assert.Equal(t, []string{defaultMode, defaultMode, defaultMode, defaultMode}, computeModes(t, n))
		awaitRefusal(n, smallPods(n), refusal.Draining)

		n.Must("sh", "-c", "sed s/580.126.09/590.48.01/ /run/testnode/gpus.yaml >/run/newer.yaml")
		n.Must("gpusim", "install", "--layout", "operator", "--gpus", "/run/newer.yaml")
		n.Must("mpshare", "drain", "--undo")
		smallPods(n)().RunEventually(harness.Container{}).Must("gpu-client")
		assert.EqualValues(t, "590.48.01", n.Status().Driver)
	})
}

func TestDrainOfSomeGPUs(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		gpus := n.Status().GPUs
		assert.Contains(t, n.Exec("mpshare", "drain", "9").Stderr, `no GPU "9"`)
		client := runClient(askingPod(n, "web", "memory=4Gi", "uuid="+gpus[3].UUID), "1Gi")

		assert.Contains(t, n.Exec("mpshare", "drain", "--timeout", "0", "0,", gpus[1].UUID).Stderr, "on another GPU of the pool")
		next := askingPod(n, "next", "fraction=1")
		assert.Equal(t, gpus[2].UUID, grantedGPUs(next.Run(harness.Container{})))
		requireUninterrupted(t, n, client)

		next.Remove()
		client.Pod.Remove()
		n.Must("mpshare", "drain", "0", "1")
		assert.Equal(t, []string{defaultMode, defaultMode, exclusiveMode, exclusiveMode}, computeModes(t, n))
		assert.Empty(t, driverState(t, n).GPUs[0].Processes)
		awaitRefusal(n, smallPods(n, "gpus=3"), refusal.Draining)

		n.Must("mpshare", "drain", "--undo", "1")
		smallPods(n, "gpus=3")().RunEventually(harness.Container{}).Must("gpu-client", "--device", "2")
		assert.True(t, n.Status().GPUs[0].Draining)
	})
}

func TestForcedDrainEndsContainersCleanly(t *testing.T) {
	onNode(t, harness.Options{GPUs: "h100-mig"}, func(t *testing.T, n *harness.Node) {
		gpus := n.Status().GPUs
		busy := runClient(askingPod(n, "busy", "memory=4Gi", "uuid="+gpus[0].UUID), "1Gi", "--busy")
		stubborn := runClient(askingPod(n, "stubborn", "memory=4Gi", "uuid="+gpus[1].UUID), "1Gi", "--busy", "--ignore-term")
		spared := runClient(askingPod(n, "spared", "memory=4Gi", "uuid="+gpus[2].UUID), "1Gi")

		n.Must("mpshare", "drain", "--force", "--timeout", "0", gpus[0].Parent)
		for _, app := range []*harness.Instance{busy, stubborn} {
			assert.Contains(t, app.Wait().Stdout, "the operator is draining its GPU")
		}
		assert.NotContains(t, n.Log(harness.MPSD), "fatal GPU fault")
		requireUninterrupted(t, n, spared)
		n.AwaitHolders("spared")
		_, err := busy.Pod.TryCreate(harness.Container{})
		harness.RequireRefused(t, err, refusal.Draining)
		assert.Equal(t, api.CauseDrain, n.Status().Ended[0].Cause)
	})
}

func TestForcedDrainOfTheNodeLeavesNothingBooked(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		runClient(askingPod(n, "web", "memory=4Gi"), "1Gi")
		n.Must("mpshare", "drain", "--force", "--timeout", "0")
		// By then the plugin has told the new process of the pod, which lives on.
		status := n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.True(c, status.Plugin.Connected) })
		assert.Empty(t, status.Shares)
		assert.NotContains(t, n.Must("cat", "/proc/mounts"), "/run/mpshare/")
	})
}

func TestShareOnADrainingGPUGetsMPSBack(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		app := smallPods(n)().Run(harness.Container{})
		n.Must("mpshare", "drain", "--no-wait", "0")
		before := n.Status().Pools[0]
		n.Crash(harness.MPSD)
		signal(t, before.DaemonPID, syscall.SIGKILL)
		n.Start(harness.MPSD)
		awaitNewServer(n, before)
		assert.Contains(t, app.Must("gpu-client"), "mps=true")
	})
}

func TestAutomaticDrainIsApartFromTheOperators(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		automatic := func(undo bool) {
			_, err := n.API.Drain(n.Context(), api.DrainRequest{For: "a driver upgrade", Undo: undo})
			require.NoError(t, err)
		}
		automatic(false)
		assert.Contains(t, n.Must("mpshare", "drain", "--undo"), "stays drained for a driver upgrade")
		awaitRefusal(n, smallPods(n), refusal.Draining, "a driver upgrade")

		n.Must("mpshare", "drain")
		automatic(true)
		awaitRefusal(n, smallPods(n), refusal.Draining, "by the operator")
		n.Must("mpshare", "drain", "--undo")
		n.AwaitReady()
	})
}

func TestComputeModeCanBeLeftAlone(t *testing.T) {
	onNode(t, harness.Options{Config: "exclusiveMode: false"}, func(t *testing.T, n *harness.Node) {
		smallPods(n)().Run(harness.Container{}).Must("gpu-client")
		assert.Equal(t, []string{defaultMode}, computeModes(t, n))
	})
}

func TestForcedDrainGoesOnAfterARestart(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		stubborn := runClient(askingPod(n, "stubborn", "memory=4Gi"), "1Gi", "--ignore-term")
		drain := exec.CommandContext(t.Context(), "mpshare", "drain", "--force", "--timeout", "0")
		require.NoError(t, drain.Start())
		t.Cleanup(func() { _ = drain.Wait() })
		stubborn.AwaitLog("the operator is draining its GPU")
		require.NoError(t, drain.Process.Kill())
		n.Kill(harness.MPSD)

		assert.Equal(t, 128+int(syscall.SIGKILL), stubborn.Wait().Code)
		n.AwaitHolders()
	})
}
