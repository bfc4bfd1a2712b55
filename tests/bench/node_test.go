//go:build bench

package bench

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
)

// fullNode is how many shares eight GPUs take.
const fullNode = 384

func small() map[string]string { return harness.Ask("memory=1Gi") }

func TestFullNode(t *testing.T) {
	harness.Run(t, harness.Options{GPUs: "h100x8"}, func(t *testing.T, n *harness.Node) {
		mpsd := n.PID(harness.MPSD)
		printLoad(t, "mpsd's CPU, idle", mpsd)

		runClient := func() {
			n.RunPod(harness.Pod{Annotations: small()}).Run(harness.Container{Command: []string{"gpu-client", "--hold", "inf"}})
		}
		for range fullNode - 1 {
			runClient()
		}
		quiet := bookLastShare(t, n)
		stop := scrapeContinuously(t)
		scraped := bookLastShare(t, n)
		scrapes := stop()
		figure("Booking the 384th share, during scrapes", "p99 %.1f ms against %.1f with none, median %.1f against %.1f (%d scrapes) %s",
			milliseconds(scraped, .99), milliseconds(quiet, .99), milliseconds(scraped, .5), milliseconds(quiet, .5), scrapes,
			target(milliseconds(scraped, .99), 50, " ms"))

		runClient()
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Equal(c, 48, status.GPUs[7].Clients) })
		printMemory(t, "mpsd's memory, with 384 shares", mpsd, 40)
		printMemory(t, "The plugin's memory, with 384 shares", n.PID(harness.Plugin), 25)
		guardian := n.Status().Guardian.PID
		figure("The guardian's memory, with 384 clients", "%.1f MB of its own", float64(memoryOf(t, guardian).RssAnon)/1e6)
		var both sync.WaitGroup
		both.Go(func() { printLoad(t, "The guardian's CPU, with 384 clients", guardian) })
		printLoad(t, "mpsd's CPU, watching 384 clients", mpsd)
		both.Wait()
	})
}

// bookLastShare times many bookings, each for a new pod, and releases each.
func bookLastShare(t *testing.T, n *harness.Node) (samples []time.Duration) {
	t.Helper()
	for i := range 1000 {
		pod, sandbox := api.Holder{Kind: api.KindPod, ID: strconv.Itoa(i)}, api.Sandbox{PID: os.Getpid()}
		samples = append(samples, timed(func() {
			grant, err := n.API.Book(t.Context(), api.BookRequest{Holder: pod, Sandbox: sandbox, Annotations: small(), Container: "app"})
			require.NoError(t, err)
			require.NotNil(t, grant)
		}))
		require.NoError(t, n.API.Release(t.Context(), api.ReleaseRequest{Holder: pod, Sandbox: sandbox}))
		time.Sleep(5 * time.Millisecond) // This spreads the bookings over every part of a scrape.
	}
	return samples
}

// scrapeContinuously keeps one scrape under way, so that every booking meets one. stop returns how many there were.
func scrapeContinuously(t *testing.T) (stop func() int) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	scrapes := make(chan int, 1)
	go func() {
		count := 0
		defer func() { scrapes <- count }()
		for ; ctx.Err() == nil; count++ {
			response, err := http.Get("http://127.0.0.1:9402/metrics")
			if !assert.NoError(t, err) {
				return
			}
			body, _ := io.ReadAll(response.Body)
			_ = response.Body.Close()
			assert.GreaterOrEqual(t, bytes.Count(body, []byte("\nmpshare_share_memory_booked_bytes{")), fullNode-1)
		}
	}()
	return func() int {
		cancel()
		return <-scrapes
	}
}

func memoryOf(t *testing.T, pid int) procfs.ProcStatus {
	t.Helper()
	process, err := procfs.NewProc(pid)
	require.NoError(t, err)
	status, err := process.NewStatus()
	require.NoError(t, err)
	return status
}

func printMemory(t *testing.T, name string, pid int, limitMB float64) {
	t.Helper()
	status := memoryOf(t, pid)
	resident := float64(status.VmRSS) / 1e6
	figure(name, "%.1f MB resident, and at most %.1f so far %s", resident, float64(status.VmHWM)/1e6, target(resident, limitMB, " MB"))
}

// printLoad counts NVML's work, which is in the process, and apart from it the control program that mpsd runs.
func printLoad(t *testing.T, name string, pid int) {
	t.Helper()
	const window = 45 * time.Second
	used := func() (own, children time.Duration) {
		threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
		require.NoError(t, err)
		require.NotEmpty(t, threads)
		for _, thread := range threads {
			var ran time.Duration
			text, _ := os.ReadFile(thread)
			_, _ = fmt.Sscan(string(text), &ran)
			own += ran
		}
		process, err := procfs.NewProc(pid)
		require.NoError(t, err)
		stat, err := process.Stat()
		require.NoError(t, err)
		return own, time.Duration(stat.CUTime+stat.CSTime) * 10 * time.Millisecond
	}
	own, children := used()
	time.Sleep(window)
	ownAfter, childrenAfter := used()
	figure(name, "%.2f%% of a core, and %.2f%% in the control program",
		100*(ownAfter-own).Seconds()/window.Seconds(), 100*(childrenAfter-children).Seconds()/window.Seconds())
}

func TestRecovery(t *testing.T) {
	harness.Run(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		n.RunPod(harness.Pod{Annotations: small()}).Run(harness.Container{})
		for _, victim := range []struct {
			name string
			pid  func() int
		}{
			{"mpsd", func() int { return n.PID(harness.MPSD) }},
			{"the MPS daemon", func() int { return n.Status().Pools[0].DaemonPID }},
		} {
			var samples []time.Duration
			for range 7 {
				time.Sleep(11 * time.Second) // A daemon that dies sooner after its start is restarted with back-off.
				pod, pid := n.RunPod(harness.Pod{Annotations: small()}), victim.pid()
				samples = append(samples, timed(func() {
					require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
					n.Until("it has died", func() bool { return syscall.Kill(pid, 0) != nil })
					pod.RunEventually(harness.Container{})
				}).Round(time.Millisecond))
				pod.Remove()
			}
			figure("A container runs after killing "+victim.name, "median %v, at most %v", quantile(samples, .5), quantile(samples, 1))
		}
	})
}
