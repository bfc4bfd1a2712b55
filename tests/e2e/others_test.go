//go:build node

package e2e

import (
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
)

// withoutMpshare runs stage on a node whose GPUs mpshare has let go of.
func withoutMpshare(n *harness.Node, stage func()) {
	n.Must("mpshare", "drain")
	stage()
	n.Must("mpshare", "drain", "--undo")
}

func TestDevicePluginKeepsItsGPUs(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		gpus := n.Status().GPUs
		var whole *harness.Instance
		withoutMpshare(n, func() {
			require.NoError(t, os.MkdirAll("/var/lib/kubelet/device-plugins", 0o755))
			socket, err := new(net.ListenConfig).Listen(t.Context(), "unix", "/var/lib/kubelet/device-plugins/nvidia-gpu.sock")
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, socket.Close()) })
			whole = n.RunPod(harness.Pod{}).Run(harness.Container{CDIDevices: []string{"nvidia.com/gpu=" + gpus[0].UUID}})
			spawnClient(n, whole, "gpu-client")
			spawnClient(n, whole, "gpu-client")
		})
		awaitRefusal(n, smallPods(n), refusal.NotReady, "NVIDIA's device plugin", "set `gpus`")
		assert.Equal(t, []string{defaultMode, defaultMode, defaultMode, defaultMode}, computeModes(t, n))

		n.Reconfigure("gpus: [1, 2, 3]")
		assert.Equal(t, gpus[1].UUID, grantedGPUs(smallPods(n)().RunEventually(harness.Container{})))
		assert.Contains(t, whole.Must("gpu-client"), "mps=false")
		assert.Len(t, driverState(t, n).GPUs[0].Processes, 2)

		for _, both := range []harness.Container{
			{CDIDevices: []string{"nvidia.com/gpu=" + gpus[0].UUID}},
			{Devices: []string{"/dev/nvidia0"}},
			{Env: []string{"NVIDIA_VISIBLE_DEVICES=" + gpus[0].UUID}},
		} {
			_, err := smallPods(n)().TryCreate(both)
			harness.RequireRefused(t, err, refusal.InvalidRequest, "nvidia.com/gpu", "drop one")
		}
	})
}

func TestDevicePluginKeepsItsGPUsWhileItRestarts(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		remember := func(resources string) {
			checkpoint := `{"Data": {"PodDeviceEntries": null, "RegisteredDevices": {` + resources + `}}, "Checksum": 1}`
			require.NoError(t, os.MkdirAll("/var/lib/kubelet/device-plugins", 0o755))
			require.NoError(t, os.WriteFile("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint", []byte(checkpoint), 0o600))
		}
		remember(`"nvidia.com/gpu": []`)
		awaitRefusal(n, smallPods(n), refusal.NotReady, "NVIDIA's device plugin")
		remember(`"example.com/nic": ["0"]`)
		smallPods(n)().RunEventually(harness.Container{}).Must("gpu-client")
	})
}

func TestHostProcessKeepsItsGPU(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4", Config: "enforcement: strict"}, func(t *testing.T, n *harness.Node) {
		gpus := n.Status().GPUs
		var pid int
		var end func()
		withoutMpshare(n, func() { pid, end = hostClient(t, n, "--alloc", "20Gi") })

		pod := askingPod(n, "web", "memory=8Gi")
		assert.Equal(t, gpus[1].UUID, grantedGPUs(pod.RunEventually(harness.Container{})))
		n.Eventually(func(c *assert.CollectT) {
			assert.Contains(c, n.Must("mpshare", "status"), "is in no share and uses 20721Mi")
		})
		assert.EqualValues(t, 20721, memoryOf(t, n, pid))
		assert.Equal(t, defaultMode, computeModes(t, n)[0])

		end()
		awaitRefusal(n, smallPods(n, "uuid="+gpus[0].UUID), refusal.NotReady, "joins the pool")
		pod.Remove()
		smallPods(n, "uuid="+gpus[0].UUID)().RunEventually(harness.Container{}).Must("gpu-client")
	})
}

func TestMemoryOutsideAnyShareIsNotPromised(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		_, end := hostClient(t, n, "--graphics", "--alloc", "10Gi")
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Positive(c, status.GPUs[0].Foreign) })
		pod := askingPod(n, "web", "memory=8Gi")
		_, err := pod.TryCreate(harness.Container{})
		harness.RequireRefused(t, err, refusal.NoCapacity)

		end()
		pod.RunEventually(harness.Container{}).Must("gpu-client", "--alloc", "7Gi")
	})
}
