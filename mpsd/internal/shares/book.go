package shares

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sirupsen/logrus"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/mpsd/internal/cdispec"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// wish is a holder's request, read.
type wish struct {
	api.Holder
	annotations map[string]string
	pod         request.Pod
}

func readWish(holder api.Holder, annotations map[string]string) (wish, error) {
	c := wish{Holder: holder, annotations: request.Filter(annotations)}
	var err error
	switch holder.Kind {
	case api.KindPod:
		c.pod, err = request.ParsePod(c.annotations)
	case api.KindContainer, api.KindProcess, api.KindClaim:
		c.pod, err = request.ParseLone(c.annotations)
	default:
		err = refusal.New(refusal.InvalidRequest, "%q is no kind of holder", holder.Kind)
	}
	return c, err
}

// shareOf names a container's share. Outside a pod there is one, whatever the container is called.
// Sidecars are the plugin's to skip: a second reading of the config here could disagree with it.
func (c wish) shareOf(container string) (string, bool) {
	if c.Kind != api.KindPod {
		return "", len(c.pod.Requests) > 0
	}
	return c.pod.ShareOf(container, nil)
}

// Book returns a container's grant, or nil if it has no share. At a holder's
// first call it books all of the holder's shares, or none.
func (r *Registry) Book(req api.BookRequest) (*edits.Grant, error) {
	c, err := readWish(req.Holder, req.Annotations)
	if err != nil {
		return nil, err
	}
	name, ok := c.shareOf(req.Container)
	if !ok {
		return nil, nil //nolint:nilnil // No share is an answer.
	}
	if err := req.Spec.CanTakeGrant(req.Container); err != nil {
		return nil, err
	}
	grant, fresh, err := r.book(c, name, req)
	if fresh {
		time.Sleep(cdispec.NoticeDelay)
	}
	return grant, err
}

func (r *Registry) book(c wish, name string, req api.BookRequest) (grant *edits.Grant, freshSpec bool, err error) {
	var sandbox proc.Info
	var uid *uint32
	if c.Kind != api.KindPod {
		uid = req.Spec.UID
	} else if req.Sandbox.PID != 0 {
		if sandbox, err = proc.Find(req.Sandbox.PID); err != nil {
			return nil, false, refusal.New(refusal.NotReady,
				"the pod's sandbox has ended, or mpsd is not in the host's PID namespace: %v", err)
		}
		uid = hostUID(sandbox.PID, req.Spec.UID)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	view := r.Hardware.View() // Read under the lock, so that the fleet sees this booking or we see its pool closed.
	h, err := r.holderLocked(view, c, name, req, uid)
	if err != nil {
		return nil, false, err
	}
	share, _ := h.Share(name)
	if grant, err = r.grantLocked(view, h, share, req, uid); err != nil {
		return nil, false, err
	}
	h.Sandbox, h.Process, h.Ended = req.Sandbox.ID, sandbox.ID, false
	if err := r.recordLocked(h); err != nil {
		return nil, false, err
	}
	if c.Kind == api.KindPod && req.Spec.SetsTwice() {
		var device string
		if device, freshSpec, err = r.Specs.Share(h.Key(), cdi.ContainerEdits{Env: grant.Edits.Env}); err != nil {
			return nil, false, refusal.New(refusal.NotReady,
				"both the image and the pod set a variable of the grant, and the CDI spec that overrides them can't be written: %v", err)
		}
		grant.Devices = append(grant.Devices, device)
	}
	r.logShare(h, share).WithField("container", req.Container).Info("granted")
	return grant, freshSpec, nil
}

func (r *Registry) logShare(h ledger.Holder, share booking.Share) *logrus.Entry {
	return r.logFor(h.Holder).WithFields(logrus.Fields{
		"gpus": strings.Join(share.UUIDs(), ","), "memory": share.Memory().String(), "ceiling": share.Ceiling,
	})
}

// hostUID returns nil where the uid is not known yet. The gate then checks it.
func hostUID(sandbox int, uid *uint32) *uint32 {
	if uid == nil {
		return nil
	}
	host, err := proc.HostUID(sandbox, *uid)
	if err != nil {
		return nil
	}
	return &host
}

// holderLocked returns the holder's record with all of its shares placed, which may not be recorded yet.
func (r *Registry) holderLocked(view *fleet.View, c wish, name string, req api.BookRequest, uid *uint32) (ledger.Holder, error) {
	r.settleLocked(c.Key())
	h, held := r.holders[c.Key()]
	revoked := h.Ended && h.Sandbox == req.Sandbox.ID
	stale := !held || revoked || !maps.Equal(h.Annotations, c.annotations)
	if stale && req.Claimed {
		return h, errUnprepared
	}
	h, err := r.renewLocked(c, h, stale)
	if err != nil {
		return h, err
	}
	return r.completeLocked(view, c, h, func() ([]booking.Share, error) {
		ask := r.askLocked(c, lacks(h))
		if name == "" {
			ask.Container = req.Container
		}
		return placement.Place(r.placementForLocked(view, c.Kind, uid), r.Config, ask)
	})
}

// renewLocked returns an empty record in place of h if that is stale, or no record at all.
func (r *Registry) renewLocked(c wish, h ledger.Holder, stale bool) (ledger.Holder, error) {
	if !stale {
		return h, nil
	}
	if len(h.Running()) > 0 {
		return h, refusal.New(refusal.NotReady, "the containers of an earlier booking for %s are still ending", c.Holder)
	}
	if len(h.Shares) > 0 {
		r.freeLocked(h, "it asks anew")
	}
	return ledger.Holder{Holder: c.Holder, Annotations: c.annotations, BookedAt: time.Now()}, nil
}

// completeLocked places the shares that h lacks: all of them, unless it was rebuilt from the containers that had started.
func (r *Registry) completeLocked(view *fleet.View, c wish, h ledger.Holder, place func() ([]booking.Share, error)) (ledger.Holder, error) {
	switch {
	case len(h.Shares) == len(c.pod.Requests):
		return h, nil
	case view.Problem != nil:
		return h, view.Problem
	case r.rebuildingLocked():
		return h, errRebuilding
	}
	shares, err := place()
	// Something may have ended, with its watch yet to say so.
	if err != nil && !slices.Contains([]refusal.Reason{refusal.InvalidRequest, refusal.NoSuchGPU}, refusal.From(err).Reason) {
		if freed := r.sweepLocked(); r.sweepOutsidersLocked() || freed {
			shares, err = place()
		}
	}
	h.Shares = append(slices.Clone(h.Shares), shares...)
	return h, err
}

// placementForLocked also closes the pools that another uid holds, where the uid is known.
func (r *Registry) placementForLocked(view *fleet.View, kind api.Kind, uid *uint32) []booking.GPU {
	gpus := r.placementLocked(view, kind)
	if uid == nil {
		return gpus
	}
	conflicts := r.conflictsLocked(view, *uid)
	for i := range gpus {
		gpus[i].Closed = cmp.Or(gpus[i].Closed, conflicts[gpus[i].Pool])
	}
	return gpus
}

// askLocked asks for those of a wish's shares that are wanted.
func (r *Registry) askLocked(c wish, wanted func(share string) bool) placement.Ask {
	c.pod.Requests = slices.DeleteFunc(slices.Clone(c.pod.Requests), func(r request.Request) bool { return !wanted(r.Name) })
	return placement.Ask{Pod: c.pod, Namespace: c.Namespace, Capped: c.Kind.InKubernetes(), NamespaceUsed: r.namespaces[c.Namespace]}
}

// recordLocked stores h if it says anything new. New shares count only once they are in the ledger.
func (r *Registry) recordLocked(h ledger.Holder) error {
	before := r.holders[h.Key()]
	switch {
	case len(before.Shares) != len(h.Shares):
		if err := r.Store.Save(h); err != nil {
			return refusal.New(refusal.NotReady, "the ledger can't be written, so no new share is booked: %v", err)
		}
		r.putLocked(h)
	case before.Sandbox != h.Sandbox || before.Claim != h.Claim || before.Process != h.Process || before.Ended != h.Ended:
		r.amendLocked(h)
	}
	return nil
}
