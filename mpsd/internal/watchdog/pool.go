package watchdog

import (
	"context"
	"fmt"
	"os/exec"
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

// Pool is what the watchdog needs of an MPS daemon.
type Pool interface {
	fleet.Pool
	Clients(ctx context.Context) ([]int, error)
	StartClient(*exec.Cmd) error
	MarkWedged(server proc.ID)
	MarkStalled(uuid string, server proc.ID)
	Recheck()
	Retry()
}

var _ Pool = (*mps.Pool)(nil)

// poolsOn returns the pools that have a GPU: the shares' own by their names, and the shared one with none.
func poolsOn(view *fleet.View, g fleet.GPU) map[string]Pool {
	pools := map[string]Pool{}
	if shared, pooled := g.MPS.(Pool); pooled {
		pools[""] = shared
	}
	for name, own := range view.Servers {
		if slices.Contains(own.GPUs, g.UUID) {
			pools[name] = own
		}
	}
	return pools
}

// poolOf returns the pool that serves an owner's clients, or nil. The owner may be nil.
func poolOf(view *fleet.View, g fleet.GPU, owner *Owner) Pool {
	return poolsOn(view, g)[owner.serverOn(g.UUID)]
}

// recoverPools kills a GPU's processes that keep one of its pools from serving.
func (w *watcher) recoverPools(ctx context.Context, m *measurement) {
	g := m.gpu
	for server, pool := range poolsOn(m.view, g) {
		switch state := pool.State(); {
		case !state.FaultedAt.IsZero():
			killing := w.killAll(ctx, g, w.faultedClients(m, server, state), pool.Recheck)
			if !killing && time.Since(state.FaultedAt) > faultTimeout {
				w.killAll(ctx, g, w.unlistedClients(ctx, pool), pool.Recheck)
			}
			w.Hardware.Recheck() // For the Xids that say which GPUs are affected.
			pool.Recheck()
		case g.Exclusive && state.Problem != nil && !state.Starting() && state.Server.PID == 0:
			w.killAll(ctx, g, bypassers(m), pool.Retry) // Retried before the process is started again.
		}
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

// faultedClients returns the clients that keep a server from serving, if the fault is this GPU's.
func (w *watcher) faultedClients(m *measurement, server string, state mps.State) (victims []victim) {
	g, since := m.gpu, state.FaultedAt
	alone := !slices.ContainsFunc(m.view.GPUs, func(other fleet.GPU) bool {
		return other.UUID != g.UUID && poolsOn(m.view, other)[server] == poolsOn(m.view, g)[server]
	})
	if !alone && !state.Wedged && time.Since(since) <= faultTimeout && !w.Hardware.ErredSince(g, since.Add(-xidWindow)) {
		return nil
	}
	what := fmt.Sprintf("MPS had a fatal fault on %s, which hits every client there", g.Name(g.Index))
	if state.Wedged {
		what = "its MPS server has stopped serving, and is being replaced"
	}
	cause, after := w.lastDeath(m, server, state)
	onlyPool := len(poolsOn(m.view, g)) == 1
	for _, p := range m.processes {
		// With several servers, only MPS can say whose client one in no share is. A younger client came after the server had recovered.
		ours := p.Owner.serverOn(g.UUID) == server && (p.Owner != nil || onlyPool)
		if p.Use.Client && ours && (state.Wedged || p.Age() >= time.Since(since)) {
			victims = append(victims, victim{p, api.CauseFault, what + "; " + cause, after})
		}
	}
	return victims
}

// lastDeath says which client of a server was torn down just before its fault, perhaps with work running.
func (w *watcher) lastDeath(m *measurement, server string, state mps.State) (cause string, holder api.Holder) {
	earliest := state.FaultedAt.Add(-w.GuardianHold - w.releaseTimeout)
	if state.Wedged { // That takes longer to find.
		earliest = earliest.Add(-time.Minute)
	}
	stillHeld := slices.Concat(m.processes, m.exited)
	pool := poolsOn(m.view, m.gpu)[server]
	w.mu.Lock()
	defer w.mu.Unlock()
	var last *mpsClient
	for _, g := range m.view.GPUs {
		watcher := w.watchers[g.UUID]
		if watcher == nil || g.UUID != w.uuid && !state.Wedged || poolsOn(m.view, g)[server] != pool {
			continue
		}
		for _, c := range watcher.deaths {
			// With no guardian, a death is noticed up to one interval late.
			inTime := c.diedAt.After(earliest) && c.diedAt.Before(state.FaultedAt.Add(guardInterval))
			held := slices.ContainsFunc(stillHeld, func(p Process) bool { return p.ID == c.ID })
			suspect := inTime && !held && (!c.harmless || state.Wedged) && c.owner.serverOn(g.UUID) == server
			if suspect && (last == nil || c.diedAt.After(last.diedAt)) {
				last = c
			}
		}
	}
	switch {
	case last == nil:
		return likelyCause, holder
	case last.owner == nil:
		return fmt.Sprintf("process %q (pid %d on the node), which was in no share, died just before it", last.Name, last.PID), holder
	}
	return fmt.Sprintf("process %q of %s died just before it", last.Name, last.owner.Holder), last.owner.Holder
}

// unlistedClients returns the clients that MPS knows of and NVML, after the fault, doesn't.
func (w *Watchdog) unlistedClients(ctx context.Context, pool Pool) (victims []victim) {
	began := proc.Now()
	clients, _ := pool.Clients(ctx) // A daemon that doesn't answer is replaced, which ends the fault too.
	owners := ownersOf(w.Bookings.Holders())
	for _, pid := range clients {
		if info, err := proc.Lookup(pid); err == nil && info.Start < began {
			p := Process{Info: info, Use: gpu.Process{PID: pid, Client: true}, Owner: owners.of(info)}
			victims = append(victims, victim{Process: p, cause: api.CauseFault, why: "MPS had a fatal fault; " + likelyCause})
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
			victims = append(victims, victim{Process: p, cause: api.CauseBypass, why: why})
		}
	}
	return victims
}
