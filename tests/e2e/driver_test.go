//go:build node

package e2e

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
)

// requireShareStarts makes one attempt at a pod with a share, and runs a client in it.
func requireShareStarts(t *testing.T, n *harness.Node) *harness.Instance {
	t.Helper()
	app := smallPods(n)().Run(harness.Container{})
	require.Contains(t, app.Must("gpu-client", "--alloc", "256Mi"), "mps=true")
	return app
}

func TestDriverIsFoundWhereverItIs(t *testing.T) {
	for _, layout := range []string{"linked", "debian", "gke", "custom"} {
		t.Run(layout, func(t *testing.T) {
			onNode(t, harness.Options{GPUs: "h200", NoDriver: true}, func(t *testing.T, n *harness.Node) {
				n.InstallDriver("--layout", layout)
				if layout == "custom" {
					n.Must("sh", "-c", "echo /usr/local/gpu/lib >/etc/ld.so.conf.d/gpu.conf && /sbin/ldconfig")
				}
				n.AwaitReady()
				awaitHealth(n)
				app := requireShareStarts(t, n)
				// gpu-client is static, so it doesn't show that a program would find the library.
				library := app.Must("sh", "-c", "strings /etc/ld.so.cache | grep -m1 '^/.*/libcuda.so.1$'")
				app.Must("test", "-f", strings.TrimSpace(library))
			})
		})
	}
}

func TestRunNeedsNoCDI(t *testing.T) {
	onNode(t, harness.Options{GPUs: "h200", Layout: "linked"}, func(t *testing.T, n *harness.Node) {
		hideProgram(n, "mpshare-cdi-hook")
		awaitRefusal(n, smallPods(n), refusal.NotReady, "no CDI spec")
		assert.Contains(t, n.Must("mpshare", "run", "--memory", "4Gi", "--", harness.Path("bin/simulator/gpu-client")), "mps=true")
	})
}

func TestDriverPodThatRestartsWithTheSameVersionClosesNothing(t *testing.T) {
	onNode(t, harness.Options{Layout: "operator"}, func(t *testing.T, n *harness.Node) {
		client := runClient(askingPod(n, "web", "memory=4Gi"), "1Gi")
		n.Must("sh", "-c", "cp -a /run/nvidia/driver /run/nvidia/next && mv /run/nvidia/driver /run/nvidia/old")
		awaitRefusal(n, smallPods(n), refusal.NotReady, "files have changed")
		n.Must("mv", "/run/nvidia/next", "/run/nvidia/driver")

		n.AwaitReady()
		requireShareStarts(t, n)
		requireUninterrupted(t, n, client)
	})
}

func TestBlackwellHasItsSMsCounted(t *testing.T) {
	onNode(t, harness.Options{GPUs: "rtx5090"}, func(t *testing.T, n *harness.Node) {
		assert.Equal(t, 170, n.Status().GPUs[0].SMs)
		app := askingPod(n, "web", "memory=2Gi", "compute=5").Run(harness.Container{})
		assert.Equal(t, "5", app.Env()["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"])
		assert.Contains(t, app.Must("gpu-client"), "sms=8 ")
	})
}

func readiness(status api.Status) (ready []bool) {
	for _, gpu := range status.GPUs {
		ready = append(ready, gpu.Ready)
	}
	return ready
}

func TestOnlyAnXidThatAsksForAResetClosesAGPU(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(_ *testing.T, n *harness.Node) {
		for _, xid := range []int{8, 11, 14, 25, 32, 37, 38, 39, 41, 69, 121, 137} {
			n.Fault("xid", strconv.Itoa(xid), "--gpu", "0")
		}
		n.Fault("xid", "109", "--gpu", "1")
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
			assert.Contains(c, status.GPUs[1].Problem, "Xid 109")
			assert.Equal(c, []bool{true, false, true, true}, readiness(status))
		})
	})
}

func TestXidInOneMIGInstanceClosesThatDeviceAlone(t *testing.T) {
	onNode(t, harness.Options{GPUs: "h100-mig"}, func(t *testing.T, n *harness.Node) {
		gpus := n.Status().GPUs
		require.Equal(t, gpus[0].Parent, gpus[1].Parent)
		n.Fault("xid", "95", "--gpu", gpus[1].UUID)
		status := n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Contains(c, status.GPUs[1].Problem, "Xid 95") })
		assert.True(t, status.GPUs[0].Ready)

		n.Must("mpshare", "drain", "--undo")
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.NotContains(c, readiness(status), false) })
		n.Fault("xid", "79", "--gpu", gpus[0].Parent)
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
			assert.Equal(c, []bool{false, false}, readiness(status)[:2])
		})
	})
}

func TestLibrariesLeftOnTheHostGiveWayToThoseOfTheLoadedModule(t *testing.T) {
	onNode(t, harness.Options{NoDriver: true}, func(t *testing.T, n *harness.Node) {
		n.Must("sh", "-c", "cd /usr/lib && echo >libnvidia-ml.so.470.1 && ln -s libnvidia-ml.so.470.1 libnvidia-ml.so.1")
		awaitRefusal(n, smallPods(n), refusal.NotReady, "libnvidia-ml.so.470.1 can't be loaded")
		n.InstallDriver("--layout", "operator")
		assert.Equal(t, "/run/nvidia/driver", n.AwaitReady().DriverRoot)
		requireShareStarts(t, n)
	})
}
