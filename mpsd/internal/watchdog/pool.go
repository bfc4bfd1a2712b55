package watchdog

import (
	"context"
	"fmt"
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/mps"
)

const (
	// xidWindow is how long before a fault was seen an Xid can be what caused it.
	xidWindow = 15 * time.Second
	// faultTimeout is how long a pool may stay faulted before all of its clients are killed, not only the affected.
	faultTimeout = 15 * time.Second
	likelyCause  = "most likely a client was killed in the middle of a kernel, or made an illegal memory access"
)

// Pool is what the watchdog needs of a GPU's MPS daemon.
type Pool interface {
	fleet.Pool
	Clients(ctx context.Context) ([]int, error)
	Recheck()
	Retry()
}

var _ Pool = (*mps.Pool)(nil)

// recoverPool kills a GPU's processes that keep its pool from serving, and reports whether it killed any.
func (w *Watchdog) recoverPool(ctx context.Context, g fleet.GPU, m Measurement) (killed bool) {
	pool, pooled := g.MPS.(Pool)
	if !pooled {
		return false
	}
	switch state := pool.State(); {
	case !state.FaultedAt.IsZero():
		killed = w.killFaultedClients(ctx, g, m, state.FaultedAt)
		if !killed && time.Since(state.FaultedAt) > faultTimeout {
			killed = w.killUnlistedClients(ctx, pool)
		}
		w.Hardware.Recheck() // For the Xids that say which GPUs are affected.
		pool.Recheck()
	case g.Exclusive && state.Problem != nil && !state.Starting() && state.Server.PID == 0:
		killed = w.killBypassers(ctx, g, m)
		if killed {
			pool.Retry() // Before the process is started again.
		}
	}
	return killed
}

// killFaultedClients kills the clients that keep a server in the FAULT state, if the fault is this GPU's.
func (w *Watchdog) killFaultedClients(ctx context.Context, g fleet.GPU, m Measurement, since time.Time) (killed bool) {
	alone := !slices.ContainsFunc(m.view.GPUs, func(other fleet.GPU) bool { return other.MPS == g.MPS && other.UUID != g.UUID })
	if !alone && time.Since(since) <= faultTimeout && !w.Hardware.ErredSince(g, since.Add(-xidWindow)) {
		return false
	}
	why := fmt.Sprintf("MPS had a fatal fault on %s, which hits every client there; %s", g.Name(g.Index), likelyCause)
	for _, p := range m.Usage[g.UUID] {
		// A younger client came after the server had recovered.
		if p.Use.Client && p.Age() >= time.Since(since) {
			killed = w.kill(ctx, g, p, api.CauseFault, why) || killed
		}
	}
	return killed
}

// killUnlistedClients kills the clients that MPS knows of and NVML, after the fault, doesn't.
func (w *Watchdog) killUnlistedClients(ctx context.Context, pool Pool) (killed bool) {
	began := proc.Now()
	clients, _ := pool.Clients(ctx) // A daemon that doesn't answer is replaced, which ends the fault too.
	owners := ownersOf(w.Bookings.Holders())
	for _, pid := range clients {
		if info, err := proc.Find(pid); err == nil && info.Start < began {
			p := Process{info, gpu.Process{PID: pid, Client: true}, owners.of(info)}
			killed = w.kill(ctx, fleet.GPU{}, p, api.CauseFault, "MPS had a fatal fault; "+likelyCause) || killed
		}
	}
	return killed
}

// killBypassers kills a share's processes that took an exclusive GPU while MPS was away.
// No server can start until they have gone, and they have no limits.
func (w *Watchdog) killBypassers(ctx context.Context, g fleet.GPU, m Measurement) (killed bool) {
	why := fmt.Sprintf("it started while MPS was down, so it has no limits and keeps MPS off %s; start it again", g.Name(g.Index))
	for _, p := range m.Usage[g.UUID] {
		if p.Owner != nil && p.Use.Compute {
			killed = w.kill(ctx, g, p, api.CauseBypass, why) || killed
		}
	}
	return killed
}
