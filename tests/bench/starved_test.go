//go:build bench

package bench

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
)

// pluginTimeout is how long the NRI plugin waits for a booking.
const pluginTimeout = 500 * time.Millisecond

// chartRequest is the CPU that the chart requests for mpsd, in thousandths of a core.
func chartRequest(t *testing.T) int64 {
	t.Helper()
	text, err := os.ReadFile(harness.Path("configs/helm/mpshare/values.yaml"))
	require.NoError(t, err)
	var values struct {
		Resources map[string]struct{ Requests map[string]resource.Quantity }
	}
	require.NoError(t, yaml.Unmarshal(text, &values))
	return new(values.Resources["mpsd"].Requests["cpu"]).MilliValue()
}

// giveCPU moves a process to a cgroup with the weight that kubelet gives such a request.
func giveCPU(t *testing.T, pid int, millicores int64) {
	t.Helper()
	shares := millicores * 1024 / 1000
	root, file, weight := "/sys/fs/cgroup/cpu", "cpu.shares", shares
	if _, err := os.Stat(root); err != nil {
		root, file, weight = "/sys/fs/cgroup", "cpu.weight", 1+(shares-2)*9999/262142
	}
	group := filepath.Join(root, "bench-"+strconv.Itoa(pid))
	require.NoError(t, os.MkdirAll(group, 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(group, file), []byte(strconv.FormatInt(weight, 10)), 0))
	require.NoError(t, os.WriteFile(filepath.Join(group, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0))
}

func TestSaturatedNode(t *testing.T) {
	harness.Run(t, harness.Options{GPUs: "h100x8"}, func(t *testing.T, n *harness.Node) {
		for range 150 {
			n.RunPod(harness.Pod{Annotations: small()}).Run(harness.Container{Command: []string{"gpu-client", "--hold", "inf"}})
		}
		for range runtime.NumCPU() {
			hog := exec.CommandContext(t.Context(), "sh", "-c", "while :; do :; done")
			require.NoError(t, hog.Start())
			t.Cleanup(func() { _ = hog.Wait() })
			giveCPU(t, hog.Process.Pid, 1000)
		}
		request := chartRequest(t)
		giveCPU(t, n.PID(harness.MPSD), request)
		quiet, scraped := bookFew(t, n, func() {}), bookFew(t, n, func() { scrape(t) })
		slowest := milliseconds(scraped, 1)
		figure("Booking with no idle CPU, during a scrape", "at most %.0f ms against %.0f with none, with a request of %dm %s",
			slowest, milliseconds(quiet, 1), request, target(slowest, float64(pluginTimeout.Milliseconds()), " ms"))
	})
}

func scrape(t *testing.T) {
	t.Helper()
	if response, err := http.Get("http://127.0.0.1:9402/metrics"); assert.NoError(t, err) {
		_, _ = io.Copy(io.Discard, response.Body)
		_ = response.Body.Close()
	}
}

// bookFew times 24 bookings, each just after beside has begun.
func bookFew(t *testing.T, n *harness.Node, beside func()) (samples []time.Duration) {
	t.Helper()
	for i := range 24 {
		var running sync.WaitGroup
		running.Go(beside)
		time.Sleep(50 * time.Millisecond)
		pod, sandbox := api.Holder{Kind: api.KindPod, ID: strconv.Itoa(i)}, api.Sandbox{PID: os.Getpid()}
		samples = append(samples, timed(func() {
			_, err := n.API.Book(t.Context(), api.BookRequest{Holder: pod, Sandbox: sandbox, Annotations: small(), Container: "app"})
			require.NoError(t, err)
		}))
		require.NoError(t, n.API.Release(t.Context(), api.ReleaseRequest{Holder: pod, Sandbox: sandbox}))
		running.Wait()
	}
	return samples
}
