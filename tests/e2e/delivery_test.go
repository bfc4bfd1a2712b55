//go:build node

package e2e

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
)

func TestGrantBesideThePodsOwnShm(t *testing.T) {
	for gpus, replaced := range map[string]bool{"t4": true, "l4x4": false} {
		t.Run(gpus, func(t *testing.T) {
			onNode(t, harness.Options{GPUs: gpus}, func(t *testing.T, n *harness.Node) {
				require.NoError(t, os.MkdirAll("/run/volume/own", 0o777))
				for _, destination := range []string{"/dev/shm", "/dev/shm/"} {
					app := smallPods(n)().Run(harness.Container{Mounts: []harness.Mount{{From: "/run/volume", To: destination}}})
					assert.Contains(t, app.Must("gpu-client"), "mps=true")
					assert.Equal(t, replaced, app.Exec("test", "-d", "/dev/shm/own").Code != 0)
					app.Must("dd", "if=/dev/zero", "of=/dev/shm/file", "bs=1M", "count=70") // Past a container's usual 64 MiB.
				}

				readOnly := harness.Mount{From: "/run/volume", To: "/run", ReadOnly: true}
				_, err := smallPods(n)().TryCreate(harness.Container{Mounts: []harness.Mount{readOnly}})
				harness.RequireRefused(t, err, refusal.InvalidRequest, "read-only volume at /run")
			})
		})
	}
}

func TestGrantToAPrivilegedContainer(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		third := n.Status().GPUs[2].UUID
		app := n.RunPod(harness.Pod{Privileged: true, Annotations: harness.Ask("memory=4Gi", "uuid="+third)}).
			Run(harness.Container{Privileged: true})
		app.Must("test", "-c", "/dev/nvidia0")
		assert.Contains(t, app.Must("gpu-client", "--alloc", "3Gi"), "device="+third)
		assert.Equal(t, 1, app.Exec("gpu-client", "--alloc", "5Gi").Code)
	})
}

func TestGrantCannotBeLeftByDroppingItsVariables(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		login := smallPods(n)().Run(harness.Container{}).Exec("env", "-i", "/bin/gpu-client")
		assert.Equal(t, 1, login.Code)
		assert.Contains(t, login.Output(), "UNAVAILABLE")
	})
}

func TestSidecarIsLeftOutOfThePodsShare(t *testing.T) {
	onNode(t, harness.Options{GPUs: "t4"}, func(t *testing.T, n *harness.Node) {
		pod := askingPod(n, "web", "memory=4Gi")
		assert.Zero(t, pod.Run(harness.Container{Name: "istio-init", Command: []string{"true"}}).Wait().Code)
		sidecar := pod.Run(harness.Container{Name: "istio-proxy", UID: 1337})
		pod.Run(harness.Container{UID: 1000}).Must("gpu-client", "--alloc", "3Gi")

		assert.NotContains(t, sidecar.Env(), "CUDA_MPS_PIPE_DIRECTORY")
		assert.NotContains(t, sidecar.Must("ls", "/dev"), "nvidia")
		assert.Equal(t, []string{"app"}, n.Status().Shares[0].Running)
	})
}

func TestInitContainersTakeThePodsShareInTurn(t *testing.T) {
	onNode(t, harness.Options{GPUs: "t4"}, func(t *testing.T, n *harness.Node) {
		_, err := askingPod(n, "apart", "a.memory=10Gi", "b.memory=10Gi", "c.memory=10Gi").TryCreate(harness.Container{Name: "a"})
		harness.RequireRefused(t, err, refusal.NoSuchGPU, "pod's share")

		pod := askingPod(n, "together", "memory=10Gi")
		for uid, name := range []string{"a", "b", "c"} {
			step := pod.Run(harness.Container{Name: name, UID: int64(uid), Command: []string{"gpu-client", "--alloc", "9Gi"}}).Wait()
			assert.Zero(t, step.Code, step)
		}
		assert.EqualValues(t, 10240, n.Status().GPUs[0].BookedMiB)
	})
}

func TestCardOlderThanVoltaIsLeftAlone(t *testing.T) {
	onNode(t, harness.Options{GPUs: "mixed", NoDriver: true}, func(t *testing.T, n *harness.Node) {
		const p4 = `  - {uuid: GPU-00000000-0000-4000-8000-000000000004,` +
			` model: Tesla P4, memory: 7680Mi, sms: 20, capability: "6.1", minor: 3}`
		require.NoError(t, os.WriteFile("/run/p4.yaml", []byte(n.Must("cat", "/run/testnode/gpus.yaml")+p4+"\n"), 0o644))
		n.Must("gpusim", "install", "--gpus", "/run/p4.yaml")
		status := n.AwaitReady()

		assert.NotContains(t, status.Pools[0].GPUs, status.GPUs[3].UUID)
		assert.Equal(t, defaultMode, computeModes(t, n)[3])
		_, err := smallPods(n, "model=P4")().TryCreate(harness.Container{})
		harness.RequireRefused(t, err, refusal.NoSuchGPU, "Volta")
		assert.Contains(t, smallPods(n, "model=T4")().Run(harness.Container{}).Must("gpu-client"), status.GPUs[2].UUID)
	})
}

func TestSharedShmKeepsOnlyWhatARunningPodMayOwn(t *testing.T) {
	onNode(t, harness.Options{GPUs: "t4"}, func(t *testing.T, n *harness.Node) {
		gone := func(name string) func(*assert.CollectT) {
			return func(c *assert.CollectT) { assert.NoFileExists(c, "/run/mpshare/shm/"+name) }
		}
		older := smallPods(n)().Run(harness.Container{})
		older.Must("touch", "/dev/shm/older")
		written := time.Now()
		n.Until("the file is clearly older", func() bool { return time.Since(written) > 2*time.Second })
		newer := smallPods(n)().Run(harness.Container{})
		newer.Must("sh", "-c", "mkdir /dev/shm/folder && touch /dev/shm/newer /dev/shm/folder/file")

		older.Pod.Remove()
		n.Eventually(gone("older"))
		newer.Must("sh", "-c", "ls /dev/shm/newer /dev/shm/folder/file && gpu-client")
		newer.Pod.Remove()
		n.Eventually(gone("folder/file"))
		assert.Contains(t, smallPods(n)().Run(harness.Container{}).Must("gpu-client"), "mps=true")
	})
}

func TestEachMIGDeviceHasAPipeDirectory(t *testing.T) {
	onNode(t, harness.Options{GPUs: "h100-mig", CDI: "none"}, func(t *testing.T, n *harness.Node) {
		app := askingPod(n, "web", "memory=4Gi", "gpus=3").Run(harness.Container{})
		assert.Equal(t, "0=4096M", app.Env()["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"])
		for i, uuid := range strings.Split(grantedGPUs(app), ",") {
			pipe := "CUDA_MPS_PIPE_DIRECTORY=/run/nvidia-mps/" + string(rune('0'+i))
			assert.Contains(t, app.Must("env", pipe, "gpu-client", "--alloc", "3Gi"), "device="+uuid)
			assert.Equal(t, 1, app.Exec("env", pipe, "gpu-client", "--alloc", "5Gi").Code)
		}
	})
}
