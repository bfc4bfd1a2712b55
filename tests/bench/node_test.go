//go:build bench

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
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

func TestAdmissionOnAFullNode(t *testing.T) {
	harness.Run(t, harness.Options{GPUs: "h100x8"}, func(t *testing.T, n *harness.Node) {
		plugin := newRuntime(t, "mpshare-nri")
		sample := func() (samples []time.Duration) {
			for range 200 {
				samples = append(samples, plugin.creating(small())())
			}
			return samples
		}
		// One node can't be both at once, so the rounds take turns.
		var admission comparison
		for range 10 {
			empty := sample()
			var holders []api.ReleaseRequest
			for i := range fullNode - 1 {
				held := api.ReleaseRequest{Holder: api.Holder{Kind: api.KindPod, ID: strconv.Itoa(i)}, Sandbox: api.Sandbox{PID: os.Getpid()}}
				_, err := n.API.Book(t.Context(), api.BookRequest{Holder: held.Holder, Sandbox: held.Sandbox, Annotations: small(), Container: "app"})
				require.NoError(t, err)
				holders = append(holders, held)
			}
			admission.addRound(sample(), empty)
			for _, held := range holders {
				require.NoError(t, n.API.Release(t.Context(), held))
			}
		}
		admission.print("The 384th share, against the first")
	})
}

func TestFootprint(t *testing.T) {
	harness.Run(t, harness.Options{GPUs: "h100x8"}, func(t *testing.T, n *harness.Node) {
		mpsd, plugin := n.PID(harness.MPSD), n.PID(harness.Plugin)
		printLoad(t, "mpsd's CPU, idle", mpsd)

		var last *harness.Sandbox
		for range fullNode {
			last = n.RunPod(harness.Pod{Annotations: small()})
			last.Run(harness.Container{Command: []string{"gpu-client", "--hold", "inf"}})
		}
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Equal(c, 48, status.GPUs[7].Clients) })
		printLoad(t, "mpsd's CPU, watching 384 clients", mpsd)
		printMemory(t, "mpsd's memory, with 384 shares", mpsd)
		printMemory(t, "The plugin's memory, with 384 shares", plugin)

		// The gate is measured when it has done all but read its answer.
		waiting := last.Create(harness.Container{Name: "next"})
		n.Freeze(harness.MPSD)
		started := make(chan error)
		go func() { started <- waiting.TryStart() }()
		var gate int
		n.Until("the gate waits", func() bool { gate = connected("mpshare-hook"); return gate != 0 })
		printMemory(t, "The gate's memory", gate)
		n.Thaw(harness.MPSD)
		require.NoError(t, <-started)
	})
}

// connected returns a process with this name that has a socket open, or 0.
func connected(name string) int {
	all, _ := procfs.AllProcs()
	for _, process := range all {
		if comm, _ := process.Comm(); comm == name {
			if files, _ := process.FileDescriptorTargets(); strings.Contains(strings.Join(files, " "), "socket:") {
				return process.PID
			}
		}
	}
	return 0
}

func printMemory(t *testing.T, name string, pid int) {
	t.Helper()
	process, err := procfs.NewProc(pid)
	require.NoError(t, err)
	status, err := process.NewStatus()
	require.NoError(t, err)
	figure(name, "%.1f MB resident, of which %.1f MB is not its files", float64(status.VmRSS)/1e6, float64(status.RssAnon)/1e6)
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
