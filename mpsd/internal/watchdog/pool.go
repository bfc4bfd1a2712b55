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

// recoverPool kills a GPU's processes that keep its pool from serving.
func (w *Watchdog) recoverPool(ctx context.Context, m *measurement) {
	g := m.gpu
	pool, pooled := g.MPS.(Pool)
	if !pooled {
		return
	}
	switch state := pool.State(); {
	case !state.FaultedAt.IsZero():
		killing := w.killAll(ctx, g, w.faultedClients(m, state.FaultedAt), pool.Recheck)
		if !killing && time.Since(state.FaultedAt) > faultTimeout {
			w.killAll(ctx, g, w.unlistedClients(ctx, pool), pool.Recheck)
		}
		w.Hardware.Recheck() // For the Xids that say which GPUs are affected.
		pool.Recheck()
	case g.Exclusive && state.Problem != nil && !state.Starting() && state.Server.PID == 0:
		w.killAll(ctx, g, bypassers(m), pool.Retry) // Retried before the process is started again.
	}
}

// killAll begins the kills, and calls then once those that it began are over. It reports whether any victim may yet end.
func (w *Watchdog) killAll(ctx context.Context, g fleet.GPU, victims []victim, then func()) (killing bool) {
	var begun []*kill
	for _, v := range victims {
		if v.unkillable {
			continue
		}
		k, isNew := w.kill(ctx, g, v)
		if isNew {
			begun = append(begun, k)
		}
		killing = killing || !k.isOverdue()
	}
	if len(begun) > 0 {
		w.background.Go(func() {
			for _, k := range begun {
				<-k.settled
			}
			then()
		})
	}
	return killing
}

// faultedClients returns the clients that keep a server in the FAULT state, if the fault is this GPU's.
func (w *Watchdog) faultedClients(m *measurement, since time.Time) (victims []victim) {
	g := m.gpu
	alone := !slices.ContainsFunc(m.view.GPUs, func(other fleet.GPU) bool { return other.MPS == g.MPS && other.UUID != g.UUID })
	if !alone && time.Since(since) <= faultTimeout && !w.Hardware.ErredSince(g, since.Add(-xidWindow)) {
		return nil
	}
	why := fmt.Sprintf("MPS had a fatal fault on %s, which hits every client there; %s", g.Name(g.Index), likelyCause)
	for _, p := range m.processes {
		// A younger client came after the server had recovered.
		if p.Use.Client && p.Age() >= time.Since(since) {
			victims = append(victims, victim{p, api.CauseFault, why})
		}
	}
	return victims
}

// unlistedClients returns the clients that MPS knows of and NVML, after the fault, doesn't.
func (w *Watchdog) unlistedClients(ctx context.Context, pool Pool) (victims []victim) {
	began := proc.Now()
	clients, _ := pool.Clients(ctx) // A daemon that doesn't answer is replaced, which ends the fault too.
	owners := ownersOf(w.Bookings.Holders())
	for _, pid := range clients {
		if info, err := proc.Lookup(pid); err == nil && info.Start < began {
			p := Process{Info: info, Use: gpu.Process{PID: pid, Client: true}, Owner: owners.of(info)}
			victims = append(victims, victim{p, api.CauseFault, "MPS had a fatal fault; " + likelyCause})
		}
	}
	return victims
}

// bypassers returns a share's processes that took an exclusive GPU while MPS was away.
// No server can start until they have gone, and they have no limits.
func bypassers(m *measurement) (victims []victim) {
	why := fmt.Sprintf("it started while MPS was down, so it has no limits and keeps MPS off %s; start it again", m.gpu.Name(m.gpu.Index))
	for _, p := range m.processes {
		if p.Owner != nil && p.Use.Compute {
			victims = append(victims, victim{p, api.CauseBypass, why})
		}
	}
	return victims
}
