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
	_, held := r.holders[key]
	return !held && r.rebuildingLocked()
}

// Rebuilt says that every holder has been restored. The shares that no container
// had taken are booked again now, when they can't get in the way of one that runs.
func (r *Registry) Rebuilt() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rebuildUntil = time.Time{}
	view := r.Hardware.View()
	for _, h := range slices.Collect(maps.Values(r.holders)) {
		c, err := readWish(h.Holder, h.Annotations)
		if err != nil || len(h.Shares) == len(c.pod.Requests) {
			continue
		}
		gpus := r.asRestoredLocked(view)
		for i := range gpus {
			gpus[i].Closed = view.GPUs[i].Closed
		}
		// If they don't fit now, the container that needs one is told why.
		if shares, err := placement.Place(gpus, r.Config, r.askLocked(c, lacks(h))); err == nil {
			h.Shares = append(slices.Clone(h.Shares), shares...)
			r.amendLocked(h)
		}
	}
}

func lacks(h ledger.Holder) func(share string) bool {
	return func(name string) bool {
		_, has := h.Share(name)
		return !has
	}
}

// Restore takes the runtime's word for a holder where the ledger has lost it. What its containers
// claim is checked as a new request would be, but on the GPUs that they already have.
func (r *Registry) Restore(req api.RestoreRequest) error {
	c, err := readWish(req.Holder, req.Annotations)
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	h, held := r.holders[c.Key()]
	if !held {
		h = ledger.Holder{Holder: c.Holder, Annotations: c.annotations, BookedAt: time.Now(), Sandbox: req.Sandbox.ID}
		sandbox, err := proc.Find(req.Sandbox.PID)
		h.Process, h.Ended = sandbox.ID, c.Kind == api.KindPod && err != nil
	} else if h.Sandbox != req.Sandbox.ID && !maps.Equal(h.Annotations, c.annotations) {
		return nil // These containers belong to a sandbox that has been replaced.
	} else if sandbox, err := proc.Find(req.Sandbox.PID); err == nil && !h.Process.Alive() {
		h.Sandbox, h.Process, h.Ended = req.Sandbox.ID, sandbox.ID, false
	}
	before := r.holders[c.Key()]
	if h, err = r.restoreSharesLocked(c, h, req.Containers); err != nil {
		return err
	}
	for _, container := range req.Containers {
		known := slices.ContainsFunc(h.Containers, func(old ledger.Container) bool { return old.ID == container.ID })
		if name, err := shareName(h, container); err == nil && !known && container.PID != 0 {
			if record, err := describe(h.Kind, name, container); err == nil { // Otherwise it has just ended.
				h = withContainer(h, record)
			}
		}
	}
	changed := len(h.Shares) != len(before.Shares) || h.Process != before.Process || !slices.Equal(h.Containers, before.Containers)
	if changed && len(h.Shares) > 0 {
		r.logFor(h.Holder).Info("restored from what the runtime has")
		r.amendLocked(h)
		r.settleLocked(h.Key())
	}
	return nil
}

func (r *Registry) restoreSharesLocked(c wish, h ledger.Holder, containers []api.Container) (ledger.Holder, error) {
	view, pinned := r.Hardware.View(), map[string][]string{}
	draining := func(uuid string) bool {
		g, _ := view.Find(uuid)
		return g.Draining
	}
	for _, container := range containers {
		if container.PID == 0 && slices.ContainsFunc(container.GPUs, draining) {
			continue // A forced drain may have ended it, and taken its share back.
		}
		name, ok := c.shareOf(container.Name)
		if ok && lacks(h)(name) && (container.PID != 0 || pinned[name] == nil) {
			pinned[name] = container.GPUs
		}
	}
	if len(pinned) == 0 {
		return h, nil
	}
	if len(view.GPUs) == 0 {
		return h, refusal.New(refusal.NotReady, "the ledger can't be rebuilt yet: %s", view.Problem.Detail)
	}
	ask := r.askLocked(c, func(name string) bool { return pinned[name] != nil })
	ask.Pinned = pinned
	shares, err := placement.Place(r.asRestoredLocked(view), r.Config, ask)
	h.Shares = append(slices.Clone(h.Shares), shares...)
	return h, err
}

// asRestoredLocked shows the GPUs with their bookings alone. Until all are restored, running clients look like outsiders.
func (r *Registry) asRestoredLocked(view *fleet.View) []booking.GPU {
	gpus := r.placementLocked(view, api.KindPod)
	for i := range gpus {
		gpus[i].Closed, gpus[i].Foreign = nil, 0
	}
	return gpus
}
