//go:build node

package e2e

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
)

func TestGrantKeepsItsGPUsAcrossRestartsAndLeaksNothing(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		filler := askingPod(n, "filler", "fraction=1")
		filler.Run(harness.Container{})
		job := askingPod(n, "job", "memory=4Gi")
		_, err := job.TryRun(harness.Container{Command: []string{"/no/such/program"}})
		require.ErrorContains(t, err, "/no/such/program")
		filler.Remove() // Placed afresh, the job would now get the first GPU.
		second := n.Status().GPUs[1].UUID

		for range 3 {
			// Set twice, this variable needs a CDI spec of the share's own.
			crashed := job.RunEventually(harness.Container{
				Image: harness.PresetImage, Env: []string{"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=1"},
				Command: []string{"sh", "-c", "gpu-client --alloc 1Gi; exit 3"},
			}).Wait()
			assert.Equal(t, 3, crashed.Code)
			assert.Contains(t, crashed.Stdout, "device="+second)
			n.AwaitHolders("job")
		}
		assert.EqualValues(t, 4096, n.Status().GPUs[1].BookedMiB)

		job.Stop() // As kubelet leaves a finished Job's pod.
		n.AwaitHolders()
		for _, pattern := range []string{"/run/mpshare/ledger/*", "/run/cdi/mpshare-share-*"} {
			left, err := filepath.Glob(pattern)
			require.NoError(t, err)
			assert.Empty(t, left)
		}
	})
}

func TestBookingDoesNotOutliveItsPod(t *testing.T) {
	onNode(t, harness.Options{GPUs: "h100x8"}, func(_ *testing.T, n *harness.Node) {
		pod := askingPod(n, "", "fraction=1", "gpus=8")
		pod.Run(harness.Container{})
		for _, down := range [][]harness.Daemon{{harness.Plugin}, {harness.Plugin, harness.MPSD}} {
			for _, end := range []func(*harness.Sandbox){(*harness.Sandbox).Remove, (*harness.Sandbox).Stop} {
				for _, daemon := range down {
					n.Crash(daemon)
				}
				end(pod)
				for _, daemon := range down {
					n.Start(daemon)
				}
				n.AwaitReady()
				pod = askingPod(n, "", "fraction=1", "gpus=8")
				pod.Run(harness.Container{}).Must("gpu-client", "--device", "7")
			}
		}
	})
}

func TestShareIsHeldWhileContainersOutliveTheirSandbox(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		pod := askingPod(n, "web", "fraction=1")
		client := runClient(pod, "1Gi")
		sandbox := pod.PID()
		signal(t, sandbox, syscall.SIGKILL)
		n.Until("the sandbox has ended", func() bool { return syscall.Kill(sandbox, 0) != nil })

		awaitRefusal(n, smallPods(n), refusal.NoCapacity)
		requireUninterrupted(t, n, client)

		replaced := pod.Replace()
		runClient(replaced, "1Gi")
		pod.Remove() // The old sandbox's events must not free the new one's share.
		awaitRefusal(n, smallPods(n), refusal.NoCapacity)
		replaced.Remove()
		n.AwaitHolders()
	})
}

func TestGateRefusesASpecThatLostItsGrant(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		// With this spec the runtime adds no device node, as it would not with CDI turned off.
		spec := `{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": "` + n.Status().GPUs[0].UUID + `",
			"containerEdits": {"env": ["EMPTY=1"]}}]}`
		// The last folder wins in containerd, and mpsd doesn't read it.
		const dropIn = `version = 3
[plugins."io.containerd.cri.v1.runtime"]
cdi_spec_dirs = ["/etc/cdi", "/var/run/cdi", "/run/other-cdi"]
`
		require.NoError(t, os.Mkdir("/run/other-cdi", 0o755))
		require.NoError(t, os.WriteFile("/run/other-cdi/empty.json", []byte(spec), 0o644))
		require.NoError(t, os.WriteFile("/etc/containerd/conf.d/other-cdi.toml", []byte(dropIn), 0o644))
		n.Restart(harness.Containerd)
		n.AwaitReady()

		n.Eventually(func(c *assert.CollectT) {
			pod := smallPods(n)()
			defer pod.Remove()
			_, err := pod.TryRun(harness.Container{})
			assert.ErrorContains(c, err, "mpshare: not-ready")
			assert.ErrorContains(c, err, "would run without its share: /dev/nvidia0 is missing")
		})
	})
}
