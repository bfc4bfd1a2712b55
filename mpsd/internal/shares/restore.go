package shares

import (
	"maps"
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

var errRebuilding = refusal.New(refusal.NotReady, "mpsd has just started, and is checking its ledger against the runtime")

// AwaitRebuild holds back new shares until Rebuilt is called, or for this long.
func (r *Registry) AwaitRebuild(longest time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rebuildUntil = time.Now().Add(longest)
}

// Rebuilding returns the refusal that new shares get while they are held back, or nil.
func (r *Registry) Rebuilding() *refusal.Error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.rebuildingLocked() {
		return errRebuilding
	}
	return nil
}

func (r *Registry) rebuildingLocked() bool { return time.Now().Before(r.rebuildUntil) }

func (r *Registry) awaitsRebuild(key string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !r.holdsLocked(key) && r.rebuildingLocked()
}

// Rebuilt says that every holder has been restored. The shares that no container
// had taken are booked again now, when they can't get in the way of one that runs.
func (r *Registry) Rebuilt() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rebuildUntil = time.Time{}
	view := r.Hardware.View()
	for _, h := range r.holders {
		if len(unplaced(h)) == 0 {
			continue
		}
		gpus := r.bookingsOnlyLocked(view, h)
		for i := range gpus {
			gpus[i].Closed = view.GPUs[i].Closed
		}
		// If they don't fit now, the container that needs one is told why.
		if shares, err := placement.Place(gpus, r.Config, r.askLocked(h, unplaced(h))); err == nil {
			h.Shares = slices.Concat(h.Shares, shares)
			r.updateLocked(h)
		}
	}
}

// Restore takes the runtime's word for a holder where the ledger has lost it. What its containers claim is
// checked as a new request would be, but on the GPUs that they already have. What the ledger has is not checked again.
func (r *Registry) Restore(req api.RestoreRequest) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	before, held := r.holders[req.Holder.Key()]
	h := before
	sandbox, sandboxErr := proc.Find(req.Sandbox.PID)
	switch {
	case !held:
		h, err = r.resolveLocked(req.Holder, req.Annotations)
		if err != nil {
			return err
		}
		h.Sandbox, h.Process, h.Stopped = req.Sandbox.ID, sandbox.ID, h.Kind == api.KindPod && sandboxErr != nil
	case h.Sandbox != req.Sandbox.ID && !maps.Equal(h.Annotations, request.Filter(req.Annotations)):
		return nil // These containers belong to a sandbox that has been replaced.
	case sandboxErr == nil && !h.Process.Alive():
		h.Sandbox, h.Process, h.Stopped = req.Sandbox.ID, sandbox.ID, false
	}
	shares, err := r.lostSharesLocked(h, req.Containers)
	if err != nil {
		return err
	}
	h.Shares = slices.Concat(h.Shares, shares)
	for _, container := range req.Containers {
		known := slices.ContainsFunc(h.Containers, func(old ledger.Container) bool { return old.ID == container.ID })
		if share, err := bookedShare(h, container); err == nil && !known && container.PID != 0 {
			if record, err := describe(h.Kind, share.Name, container); err == nil { // Otherwise it has just exited.
				h = withContainer(h, record)
			}
		}
	}
	changed := len(shares) > 0 || h.Process != before.Process || !slices.Equal(h.Containers, before.Containers)
	if changed && len(h.Shares) > 0 {
		LogFor(r.Log, h.Holder).Info("restored from what the runtime has")
		r.updateLocked(h)
		r.freeIfDoneLocked(h.Key())
	}
	return nil
}

// lostSharesLocked places the shares that containers have and the record lacks.
func (r *Registry) lostSharesLocked(h ledger.Holder, containers []api.Container) ([]booking.Share, error) {
	view, pinned := r.Hardware.View(), map[string][]string{}
	draining := func(uuid string) bool {
		g, _ := view.Find(uuid)
		return g.Draining
	}
	for _, container := range containers {
		if container.PID == 0 && slices.ContainsFunc(container.GPUs, draining) {
			continue // A forced drain may have killed it, and taken its share back.
		}
		if name, ok := requestedShare(h, container.Name); ok && (container.PID != 0 || pinned[name] == nil) {
			pinned[name] = container.GPUs
		}
	}
	lost := slices.DeleteFunc(unplaced(h), func(r request.Request) bool { return pinned[r.Name] == nil })
	if len(lost) == 0 {
		return nil, nil
	}
	if len(view.GPUs) == 0 {
		return nil, refusal.New(refusal.NotReady, "the ledger can't be rebuilt yet: %s", view.Problem.Detail)
	}
	ask := r.askLocked(h, lost)
	ask.Pinned = pinned
	return placement.Place(r.bookingsOnlyLocked(view, h), r.Config, ask)
}

// bookingsOnlyLocked shows the GPUs with their bookings alone. Until all are restored, running clients look like outsiders.
func (r *Registry) bookingsOnlyLocked(view *fleet.View, h ledger.Holder) []booking.GPU {
	gpus := r.gpusLocked(view, h)
	for i := range gpus {
		gpus[i].Closed, gpus[i].Foreign = nil, 0
	}
	return gpus
}
