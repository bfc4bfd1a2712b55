//go:build node

package soak

import (
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

type resources struct {
	PID, Descriptors int
	// HeapKiB is its resident memory that no file backs.
	HeapKiB uint64
}

func resourcesOf(t *testing.T, pid int) resources {
	t.Helper()
	process, err := procfs.NewProc(pid)
	require.NoError(t, err)
	descriptors, err := process.FileDescriptorsLen()
	require.NoError(t, err)
	status, err := process.NewStatus()
	require.NoError(t, err)
	return resources{pid, descriptors, status.RssAnon >> 10}
}

// idleProcesses are one daemon, its server and the guardian.
var idleProcesses = map[string]int{"nvidia-cuda-mps": 2, "mpsd-guardian": 1}

// remainingProcesses counts, zombies included, the processes that mpshare starts or that hold a share.
func remainingProcesses() map[string]int {
	counts := map[string]int{}
	all, _ := procfs.AllProcs()
	for _, process := range all {
		switch name, _ := process.Comm(); name {
		case "nvidia-cuda-mps", "mpshare-hook", "mpshare", "mpshare-keeper", "gpu-client", "mpsd-guardian", "mpsd-canary":
			counts[name]++
		}
	}
	return counts
}

// goroutines ends a daemon with SIGQUIT, and counts the goroutines in its dump that the Go runtime didn't start.
func goroutines(n *harness.Node, daemon harness.Daemon) (count int) {
	n.AwaitReady()
	pid, logged := n.PID(daemon), len(n.Log(daemon))
	_ = syscall.Kill(pid, syscall.SIGQUIT)
	n.Until("the daemon has started again", func() bool { return n.PID(daemon) != pid })
	for _, creator := range regexp.MustCompile(`(?m)^created by (\S+)`).FindAllStringSubmatch(n.Log(daemon)[logged:], -1) {
		if !strings.HasPrefix(creator[1], "runtime.") {
			count++
		}
	}
	return count
}
