//go:build node

package soak

import (
	"slices"
	"syscall"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
)

// fault is a failure that the soak injects. Only a freeze uses the duration.
type fault struct {
	name string
	do   func(n *harness.Node, duration time.Duration)
}

var (
	// nonFatalFaults leave mpsd and the plugin alive.
	nonFatalFaults = []fault{
		freeze(harness.MPSD), freeze(harness.Plugin), kill(harness.Containerd),
		signalMPS("MPS daemon killed", syscall.SIGKILL, func(pool api.PoolStatus) int { return pool.DaemonPID }),
		signalMPS("MPS daemon frozen", syscall.SIGSTOP, func(pool api.PoolStatus) int { return pool.DaemonPID }),
		signalMPS("MPS server killed", syscall.SIGKILL, func(pool api.PoolStatus) int { return pool.ServerPID }),
	}
	allFaults = slices.Concat(nonFatalFaults, slices.Repeat([]fault{kill(harness.MPSD), kill(harness.Plugin)}, 2), []fault{
		{"ledger lost", func(n *harness.Node, _ time.Duration) {
			n.Crash(harness.MPSD)
			n.Must("rm", "-rf", "/run/mpshare/ledger")
			n.Start(harness.MPSD)
		}},
	})
)

func kill(daemon harness.Daemon) fault {
	return fault{string(daemon) + " killed", func(n *harness.Node, _ time.Duration) { n.Kill(daemon) }}
}

func freeze(daemon harness.Daemon) fault {
	return fault{string(daemon) + " frozen", func(n *harness.Node, duration time.Duration) {
		n.Freeze(daemon)
		time.Sleep(duration)
		n.Thaw(daemon)
	}}
}

// signalMPS leaves a frozen daemon for mpsd to replace.
func signalMPS(name string, signal syscall.Signal, victim func(api.PoolStatus) int) fault {
	return fault{name, func(n *harness.Node, _ time.Duration) {
		if pid := victim(n.AwaitReady().Pools[0]); pid != 0 {
			_ = syscall.Kill(pid, signal) // An earlier fault may have ended it.
		}
	}}
}
