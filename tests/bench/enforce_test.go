//go:build bench

package bench

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
	"mpshare.dev/mpshare/tests/simulator"
)

// TestOverrun takes its times from the simulated driver, and not from mpsd.
func TestOverrun(t *testing.T) {
	const rounds, bookedMiB = 25, 2048
	harness.Run(t, harness.Options{GPUs: "h100x8"}, func(t *testing.T, n *harness.Node) {
		var pods []*harness.Sandbox
		for _, g := range n.Status().GPUs {
			n.RunPod(harness.Pod{Annotations: harness.Ask("memory=70Gi", "uuid="+g.UUID)}).Run(harness.Container{})
			pods = append(pods, n.RunPod(harness.Pod{Annotations: harness.Ask("memory=2Gi", "uuid="+g.UUID)}))
		}
		overrunning := func() (over []bool) {
			var state simulator.Status
			require.NoError(t, json.Unmarshal([]byte(n.Must("gpusim", "status")), &state))
			over = make([]bool, len(state.GPUs))
			for i, g := range state.GPUs {
				for _, p := range g.Processes {
					over[i] = over[i] || p.MemoryMiB > bookedMiB
				}
			}
			return over
		}

		var samples []time.Duration
		for round := range rounds {
			// Each round has new containers, as one that keeps overrunning is stopped.
			dir := t.TempDir()
			script := "until [ -e /sync/go ]; do sleep 0.02; done; " +
				"env -u CUDA_MPS_PINNED_DEVICE_MEM_LIMIT gpu-client --busy --alloc 40Gi --hold inf; sleep 600"
			var apps []*harness.Instance
			for _, pod := range pods {
				apps = append(apps, pod.Run(harness.Container{
					Command: []string{"sh", "-c", script}, Mounts: []harness.Mount{{From: dir, To: "/sync"}},
				}))
			}
			time.Sleep(time.Second * time.Duration(round) / rounds) // This spreads the overruns over the watchdog's interval.
			began := time.Now()
			require.NoError(t, os.WriteFile(filepath.Join(dir, "go"), nil, 0o644))
			for freed := make([]bool, len(apps)); slices.Contains(freed, false); time.Sleep(20 * time.Millisecond) {
				require.Less(t, time.Since(began), time.Minute, "an overrun was never ended")
				allocated := make([]bool, len(apps))
				for i, app := range apps {
					allocated[i] = strings.Contains(app.Logs(), "allocated=")
				}
				for i, over := range overrunning() {
					if allocated[i] && !over && !freed[i] {
						freed[i], samples = true, append(samples, time.Since(began))
					}
				}
			}
			for _, app := range apps {
				require.Contains(t, app.Logs(), "other shares have booked that room")
				require.NoError(t, syscall.Kill(app.PID(), syscall.SIGKILL))
				app.Wait()
				app.Remove()
			}
		}
		figure("From an overrun to free room, on 8 GPUs", "p99 %.0f ms, median %.0f (%d overruns) %s",
			milliseconds(samples, .99), milliseconds(samples, .5), len(samples), target(milliseconds(samples, .99), 2000, " ms"))
	})
}
