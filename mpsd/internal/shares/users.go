package shares

import (
	"iter"

	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// singleUserContainersLocked yields the containers in pools that serve one uid at a time, each with its pool. They may have exited.
func (r *Registry) singleUserContainersLocked(view *fleet.View) iter.Seq2[string, ledger.Container] {
	poolOf := map[string]string{}
	for _, g := range view.GPUs {
		if g.MPS != nil && !g.MPS.State().MultiUser {
			poolOf[g.UUID] = g.MPS.Name()
		}
	}
	return func(yield func(string, ledger.Container) bool) {
		for _, h := range r.holders {
			for _, c := range h.Containers {
				share, _ := h.Share(c.Share)
				for _, server := range fleet.ServersOf(h.Key(), share) { // It has its shared pool's mode.
					if _, single := poolOf[server.GPUs[0]]; single && !yield(server.Name, c) {
						return
					}
				}
				for _, slice := range share.Slices {
					if pool, ok := poolOf[slice.UUID]; ok && !share.OwnServer && !yield(pool, c) {
						return
					}
				}
			}
		}
	}
}

// conflictsLocked returns a refusal for each pool in which another uid's container runs.
func (r *Registry) conflictsLocked(view *fleet.View, uid uint32) map[string]*refusal.Error {
	conflicts := map[string]*refusal.Error{}
	for pool, c := range r.singleUserContainersLocked(view) {
		if c.UID != uid && conflicts[pool] == nil && c.Process.Alive() {
			conflicts[pool] = userConflict(view, uid, c.UID)
		}
	}
	return conflicts
}

// userConflict doesn't name the other container, which may be another tenant's.
func userConflict(view *fleet.View, uid, holding uint32) *refusal.Error {
	return refusal.New(refusal.UserConflict,
		"MPS here (driver %s) serves one uid at a time, and uid %d holds it; "+
			"run as that uid in place of %d, wait, give it a share of its own with isolation: server, "+
			"or use driver 555 or later with multiUser: auto",
		view.Driver, holding, uid)
}

func (r *Registry) checkUserLocked(view *fleet.View, pools []string, uid uint32) error {
	conflicts := r.conflictsLocked(view, uid)
	for _, pool := range pools {
		if conflict := conflicts[pool]; conflict != nil {
			return conflict
		}
	}
	return nil
}
