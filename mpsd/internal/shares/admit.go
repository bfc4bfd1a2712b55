package shares

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/mps"
)

const settlingPoll = 20 * time.Millisecond

// Admit is the gate's check. It records the container's process, and returns once
// a server is there for it, or with the cause when ctx ends. It also returns
// the holder, where there is one.
func (r *Registry) Admit(ctx context.Context, req api.AdmitRequest) (api.Holder, error) {
	// A start that coincides with mpsd's own waits: a failed gate costs a Job an attempt.
	for (r.Hardware.View().Starting || r.awaitsRebuild(req.Holder)) && wait.Sleep(ctx, settlingPoll) {
		continue
	}
	entry, err := r.enter(req)
	if err != nil {
		return entry.holder, err
	}
	for _, pool := range entry.seat.pools {
		// Beside containers of its own uid it takes the server as it is, which one of their processes may have changed.
		if entry.accompanied[pool.Name()] {
			err = pool.Await(ctx)
		} else {
			err = pool.Serve(ctx, entry.uid)
		}
		if other, ok := errors.AsType[mps.OtherUserError](err); ok {
			return entry.holder, userConflict(r.Hardware.View(), entry.uid, other.UID)
		} else if err != nil {
			return entry.holder, err
		}
	}
	return entry.holder, nil
}

// entry is a container that has been recorded, and has yet to get its server.
type entry struct {
	holder api.Holder
	seat   seat
	uid    uint32
	// accompanied has the pools in which other containers run.
	accompanied map[string]bool
}

func (r *Registry) enter(req api.AdmitRequest) (entry, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	h, held := r.holders[req.Holder]
	e := entry{holder: h.Holder, accompanied: map[string]bool{}}
	if !held || h.Ended {
		return e, refusal.New(refusal.NotReady, "container %q has no booking any more; create it again", req.Container.Name)
	}
	view := r.Hardware.View()
	name, err := shareName(h, req.Container)
	if err != nil {
		return e, err
	}
	share, _ := h.Share(name)
	if e.seat, err = seatOf(view, share); err != nil {
		return e, err
	}
	if h.Kind != api.KindProcess { // A plain process has no spec.
		if err := e.seat.check(h.Kind, req.Container); err != nil {
			return e, err
		}
	}
	container, err := describe(h.Kind, name, req.Container)
	if err != nil {
		return e, err
	}
	e.uid = container.UID
	if err := r.checkUserLocked(view, e.seat, e.uid); err != nil {
		return e, err
	}
	r.eachSoleUserLocked(view, func(pool string, c ledger.Container) {
		e.accompanied[pool] = e.accompanied[pool] || c.Process != container.Process && c.Process.Alive()
	})
	r.amendLocked(withContainer(h, container))
	return e, nil
}

// shareName returns the booked share that a container's gate stands for.
func shareName(h ledger.Holder, c api.Container) (string, error) {
	name := ""
	if _, own := h.Share(c.Name); own {
		name = c.Name
	}
	if share, ok := h.Share(name); !ok || !slices.Equal(share.UUIDs(), c.GPUs) {
		return "", refusal.New(refusal.NotReady, "container %q was made for a booking that has ended; create it again", c.Name)
	}
	return name, nil
}

// describe looks up a running container's process.
func describe(kind api.Kind, share string, c api.Container) (ledger.Container, error) {
	record := ledger.Container{ID: c.ID, Name: c.Name, Share: share}
	info, err := proc.Find(c.PID)
	record.Process = info.ID
	if err == nil && c.Spec.UID != nil {
		record.UID, err = proc.HostUID(c.PID, *c.Spec.UID)
	} else if err == nil {
		record.UID, err = proc.UID(c.PID)
	}
	if err == nil && kind != api.KindProcess {
		record.Cgroup, err = proc.Cgroup(c.PID)
	}
	if err != nil {
		return record, fmt.Errorf("container %q has ended, or mpsd is not in the host's PID namespace: %w", c.Name, err)
	}
	return record, nil
}

// withContainer adds a container in place of the earlier runs of its name, so that a crash loop takes no room.
func withContainer(h ledger.Holder, c ledger.Container) ledger.Holder {
	h.Containers = append(slices.DeleteFunc(slices.Clone(h.Containers), func(old ledger.Container) bool {
		return old.Process == c.Process || old.Name == c.Name && !old.Process.Alive()
	}), c)
	return h
}
