package shares

import (
	"context"
	"slices"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// Release frees a holder's shares, now or when its containers have exited.
// An event for a sandbox that the pod has since replaced does nothing.
func (r *Registry) Release(req api.ReleaseRequest) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if h, held := r.holders[req.Holder.Key()]; held && h.Sandbox == req.Sandbox.ID && h.State() != ledger.Claimed {
		r.stopLocked(h)
	}
}

// Revoke takes back the shares of every holder that has one on these GPUs, and
// returns those holders. Their shares are free once their containers have exited.
func (r *Registry) Revoke(uuids []string) (revoked []ledger.Holder) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, h := range r.holders {
		if h.IsOn(uuids) {
			revoked = append(revoked, h)
			r.stopLocked(h)
		}
	}
	return revoked
}

func (r *Registry) stopLocked(h ledger.Holder) {
	if len(h.Running()) == 0 {
		r.freeLocked(h, ledger.Stopping)
	} else if !h.Stopped {
		h.Stopped = true
		r.updateLocked(h)
	}
}

// sweepLocked frees every holder that is done, and forgets the outsiders that have exited.
// A container's process looks like an outsider as it exits, when it has already left its cgroup.
func (r *Registry) sweepLocked() {
	for key := range r.holders {
		r.freeIfDoneLocked(key)
	}
	r.outsiders = slices.DeleteFunc(r.outsiders, func(o Outsider) bool { return !o.Inherited && !o.Process.Alive() })
}

// watchLocked has a holder looked at when one of these processes exits, and ends its watches on any others.
func (r *Registry) watchLocked(key string, processes []proc.ID) {
	watches := map[proc.ID]context.CancelFunc{}
	for id, stop := range r.watches[key] {
		if slices.Contains(processes, id) {
			watches[id] = stop
		} else {
			stop()
		}
	}
	for _, id := range processes {
		if watches[id] != nil {
			continue
		}
		ctx, stop := context.WithCancel(r.ctx)
		watches[id] = stop
		go func() {
			if id.Wait(ctx) {
				r.freeIfDone(key)
			}
		}()
	}
	r.watches[key] = watches
	if len(watches) == 0 {
		delete(r.watches, key)
	}
}

func (r *Registry) freeIfDone(key string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() == nil {
		r.freeIfDoneLocked(key)
	}
}

func (r *Registry) freeIfDoneLocked(key string) {
	h, held := r.holders[key]
	if state := h.State(); held && !state.KeepsShares() && len(h.Running()) == 0 {
		r.freeLocked(h, state)
	}
}

func (r *Registry) freeLocked(h ledger.Holder, cause ledger.State) {
	delete(r.holders, h.Key())
	r.watchLocked(h.Key(), nil)
	log := LogFor(r.Log, h.Holder)
	log.WithField("cause", string(cause)).Info("released")
	if err := r.syncLocked(h.Key()); err != nil {
		log.WithError(err).Warn("can't remove a record from the ledger")
	}
	mayHold := func(key string) bool { return r.holdsLocked(key) || r.unreadable != nil && key != h.Key() }
	if err := r.Specs.RemoveShares(mayHold); err != nil {
		log.WithError(err).Warn("can't remove a share's CDI spec")
	}
	hadServer := slices.ContainsFunc(h.Shares, func(share booking.Share) bool { return share.OwnServer })
	if hadServer || !r.Hardware.View().Settled() {
		r.Hardware.Recheck() // A pool may have been waiting for this.
	}
}
