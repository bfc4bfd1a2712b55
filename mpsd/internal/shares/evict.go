package shares

import (
	"slices"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// MarkEvicted records that mpsd has begun to stop a container, so that the next mpsd goes on with it.
func (r *Registry) MarkEvicted(holder string, container proc.ID, cause api.Cause) {
	r.mu.Lock()
	defer r.mu.Unlock()
	h := r.holders[holder]
	i := slices.IndexFunc(h.Containers, func(c ledger.Container) bool { return c.Process == container })
	if i >= 0 && h.Containers[i].Evicted != cause {
		h.Containers = slices.Clone(h.Containers)
		h.Containers[i].Evicted = cause
		r.updateLocked(h)
	}
}
