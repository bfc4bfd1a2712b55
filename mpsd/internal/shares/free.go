package shares

import (
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// Release frees a holder's shares, now or when its containers have ended.
// An event for a sandbox that the pod has since replaced does nothing.
func (r *Registry) Release(req api.ReleaseRequest) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if h, held := r.holders[req.Holder.Key()]; held && h.Sandbox == req.Sandbox.ID && h.Claim == "" {
		r.endLocked(h)
	}
}

// Revoke takes back the shares of every holder that has one on these GPUs, and
// returns those holders. Their shares are free once their containers have ended.
func (r *Registry) Revoke(uuids []string) []ledger.Holder {
	r.mu.Lock()
	defer r.mu.Unlock()
	var revoked []ledger.Holder
	for _, h := range r.holders {
		for _, share := range h.Shares {
			if slices.ContainsFunc(share.UUIDs(), func(uuid string) bool { return slices.Contains(uuids, uuid) }) {
				revoked = append(revoked, h)
				r.endLocked(h)
				break
			}
		}
	}
	return revoked
}

func (r *Registry) endLocked(h ledger.Holder) {
	if len(h.Running()) == 0 {
		r.freeLocked(h, "it was stopped")
	} else if !h.Ended {
		h.Ended = true
		r.amendLocked(h)
	}
}

func (r *Registry) settle(key string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.life.Err() == nil {
		r.settleLocked(key)
	}
}

// sweepLocked frees every holder that has ended, and reports whether there was one.
func (r *Registry) sweepLocked() (freed bool) {
	for key := range r.holders {
		freed = r.settleLocked(key) || freed
	}
	return freed
}

func (r *Registry) settleLocked(key string) (freed bool) {
	h, held := r.holders[key]
	if !held {
		return false
	}
	why := whyOver(h)
	if why == "" || len(h.Running()) > 0 {
		return false
	}
	r.freeLocked(h, why)
	return true
}

// whyOver says why a holder needs its shares no longer than its containers run, or nothing if it does.
func whyOver(h ledger.Holder) string {
	switch {
	case h.Ended:
		return "it was stopped"
	case h.Claim != "", h.Process.PID != 0 && h.Process.Alive():
		return ""
	case h.Process.PID != 0:
		return "its sandbox has ended"
	case h.Kind != api.KindPod && len(h.Containers) > 0:
		return "its process has ended"
	case len(h.Containers) == 0 && time.Since(h.BookedAt) > unclaimedFor:
		return "it never started"
	}
	return "" // A pod whose sandbox has no process waits for its stop event.
}

func (r *Registry) freeLocked(h ledger.Holder, why string) {
	r.countLocked(h, -1)
	delete(r.holders, h.Key())
	log := r.logFor(h.Holder)
	log.WithField("cause", why).Info("released")
	if err := r.Store.Remove(h.Key()); err != nil {
		log.WithError(err).Warn("can't remove a record from the ledger")
	}
	if err := r.Specs.RemoveShares(func(key string) bool { _, held := r.holders[key]; return held }); err != nil {
		log.WithError(err).Warn("can't remove a share's CDI spec")
	}
	if !r.Hardware.View().Settled() {
		r.Hardware.Recheck() // A pool may have been waiting for this.
	}
}
