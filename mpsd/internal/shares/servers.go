package shares

import (
	"context"
	"slices"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
)

// Servers returns the own servers of the shares that are known, and whether all shares are.
func (r *Registry) Servers() (servers []fleet.Server, complete bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.serversLocked(), !r.rebuildingLocked()
}

func (r *Registry) serversLocked() (all []fleet.Server) {
	for key, h := range r.holders {
		for _, share := range h.Shares {
			for _, server := range fleet.ServersOf(key, share) {
				for _, c := range h.Containers {
					if c.Share == share.Name {
						server.Wanted, server.Tenant.UID = true, c.UID
					}
				}
				all = append(all, server)
			}
		}
	}
	return all
}

// UnlessBooked calls remove if no share has, or may have, this server. None is booked meanwhile.
func (r *Registry) UnlessBooked(server string, remove func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.rebuildingLocked() && !slices.ContainsFunc(r.serversLocked(), func(s fleet.Server) bool { return s.Name == server }) {
		remove()
	}
}

// prepareServers makes the folders that a container mounts before it comes to the gate.
func (s locatedShare) prepareServers(req api.BookRequest) error {
	for _, server := range s.servers {
		if err := req.Spec.CanTakeOwnServer(req.Container); err != nil {
			return err
		}
		if err := s.view.ServerSpec(server).MakePipeDir(); err != nil {
			return refusal.New(refusal.NotReady, "the folder of the share's own MPS server can't be made: %v", err)
		}
	}
	return nil
}

// awaitPools returns a share's pools. The fleet starts those that are its own once it has a container.
func (r *Registry) awaitPools(ctx context.Context, s locatedShare) ([]fleet.Pool, error) {
	if len(s.servers) == 0 {
		return s.pools, nil
	}
	r.Hardware.Recheck()
	var pools []fleet.Pool
	for len(pools) < len(s.servers) {
		view, server := r.Hardware.View(), s.servers[len(pools)]
		if pool := view.Servers[server.Name]; pool != nil {
			pools = append(pools, pool)
			continue
		}
		for _, uuid := range server.GPUs {
			if g, _ := view.Find(uuid); g.NoOwnServer != nil {
				return nil, refusedOn(g, g.NoOwnServer)
			}
		}
		if !wait.Sleep(ctx, startupPoll) {
			return nil, refusal.New(refusal.NotReady, "the share's own MPS daemon was not started in time; see `mpshare status` on the node")
		}
	}
	return pools, nil
}
