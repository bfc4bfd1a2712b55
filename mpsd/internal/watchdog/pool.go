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
	// faultPatience is how long a pool may stay faulted before all of its clients are ended, not only the affected.
	faultPatience = 15 * time.Second
	likelyCause   = "most likely a client was killed in the middle of a kernel, or made an illegal memory access"
)

// recoverPools ends the clients that keep a server in the FAULT state, and reports whether it ended any.
func (w *Watchdog) recoverPools(ctx context.Context, view *fleet.View, usage Usage) (ended bool) {
	for _, pool := range view.Pools {
		since := pool.State().FaultedAt
		if since.IsZero() {
			continue
		}
		everyone := len(pool.GPUs) == 1 || time.Since(since) > faultPatience
		for _, g := range view.GPUs {
			if !slices.Contains(pool.GPUs, g.UUID) || !everyone && !w.Fleet.ErredSince(g, since.Add(-xidWindow)) {
				continue
			}
			for _, p := range usage[g.UUID] {
				// A younger client came after the server had recovered.
				if p.Use.Client && p.Age() >= time.Since(since) {
					why := fmt.Sprintf("MPS had a fatal fault on %s, which hits every client there; %s", g.Name(g.Index), likelyCause)
					ended = w.end(ctx, g, p, api.CauseFault, why) || ended
				}
			}
		}
		if !ended && time.Since(since) > faultPatience {
			ended = w.endUnlisted(ctx, pool)
		}
		w.Fleet.Recheck() // For the Xids that say which GPUs are affected.
		pool.Recheck()
	}
	return ended
}

// endUnlisted ends the clients that MPS knows of and NVML, after the fault, doesn't.
func (w *Watchdog) endUnlisted(ctx context.Context, pool *mps.Pool) (ended bool) {
	began := proc.Now()
	clients, _ := pool.Clients(ctx) // A daemon that doesn't answer is replaced, which ends the fault too.
	known := ownersOf(w.Shares.Holders())
	for _, pid := range clients {
		if info, err := proc.Find(pid); err == nil && info.Start < began {
			p := Process{info, gpu.Process{PID: pid, Client: true}, known.of(info)}
			ended = w.end(ctx, fleet.GPU{}, p, api.CauseFault, "MPS had a fatal fault; "+likelyCause) || ended
		}
	}
	return ended
}
