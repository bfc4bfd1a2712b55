package shares

import (
	"slices"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

var errUnprepared = refusal.New(refusal.NotReady,
	"the pod's claim is not booked on this node: its GPU is drained, or mpshare-dra is down; wait, or create the pod again")

// Prepare books a ResourceClaim's shares on the GPUs that the scheduler chose. For a
// claim written by hand it returns the CDI names that deliver the grant.
func (r *Registry) Prepare(req api.PrepareRequest) ([]string, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	asked, err := r.resolveLocked(req.Holder, req.Annotations)
	if err != nil {
		return nil, err
	}
	if req.Claim == "" || !asked.Kind.InKubernetes() || len(asked.Request.Requests) == 0 {
		return nil, refusal.New(refusal.InvalidRequest, "a claim needs its uid, a pod or itself as its holder, and a request")
	}
	view := r.Hardware.View()
	h, err := r.claimedLocked(view, asked, req)
	if err != nil {
		return nil, err
	}
	var grant *edits.Grant
	if h.Kind == api.KindClaim {
		// Its containers are not known yet, so it gets what a privileged one needs.
		grant, err = r.grantLocked(view, h, h.Shares[0], api.BookRequest{Spec: edits.Container{Privileged: true}}, nil)
		if err != nil {
			return nil, err
		}
	}
	if err := r.commitLocked(h); err != nil {
		return nil, err
	}
	for _, share := range h.Shares {
		r.logShare(h, share).WithField("claim", req.Claim).Info("booked for a claim")
	}
	if grant == nil {
		return nil, nil
	}
	device, err := r.Specs.Share(h.Key(), grant.Edits) // The pod's sandbox starts before the runtime needs it.
	return append(grant.Devices, device), err
}

// claimedLocked returns the holder's record with its shares on the scheduler's GPUs. The caller commits it.
func (r *Registry) claimedLocked(view *fleet.View, asked ledger.Holder, req api.PrepareRequest) (ledger.Holder, error) {
	h, current := r.currentLocked(asked)
	elsewhere := slices.ContainsFunc(h.Shares, func(share booking.Share) bool {
		return !slices.Equal(slices.Sorted(slices.Values(share.UUIDs())), slices.Sorted(slices.Values(req.GPUs[share.Name])))
	})
	if !current || elsewhere || h.State() == ledger.Stopping {
		if err := checkReplaceable(h); err != nil {
			return h, err
		}
		h = asked
	}
	h.Claim = req.Claim
	return r.completeLocked(view, h, func() ([]booking.Share, error) {
		ask := r.askLocked(h, unplaced(h))
		ask.Pinned = req.GPUs
		return placement.Place(r.gpusLocked(view, h), r.Config, ask)
	})
}

// Unprepare frees what was booked for a claim, now or when its containers have ended.
func (r *Registry) Unprepare(claim string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, h := range r.holders {
		if h.Claim == claim && claim != "" {
			r.stopLocked(h)
		}
	}
}
