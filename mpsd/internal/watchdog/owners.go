package watchdog

import (
	"path"
	"slices"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// maxAncestors bounds a walk up the process tree, which can change under it.
const maxAncestors = 1024

// ShareID names one share of one holder, by the holder's key.
type ShareID struct{ Holder, Name string }

// Owner is the container that a process belongs to.
type Owner struct {
	Share     ShareID
	Holder    api.Holder
	Container ledger.Container
	// gpus and servers are its share's.
	gpus    []string
	servers []fleet.Server
}

// serverOn names the share's own server on a GPU. It is empty if the share has none, or o is nil.
func (o *Owner) serverOn(uuid string) string {
	if o != nil {
		for _, server := range o.servers {
			if slices.Contains(server.GPUs, uuid) {
				return server.Name
			}
		}
	}
	return ""
}

func newOwner(h ledger.Holder, c ledger.Container) *Owner {
	share, _ := h.Share(c.Share)
	key := h.Key()
	return &Owner{ShareID{key, c.Share}, h.Holder, c, share.UUIDs(), fleet.ServersOf(key, share)}
}

// owners finds the container that a process belongs to.
type owners struct {
	byCgroup       map[string]*Owner
	byFirstProcess map[proc.ID]*Owner
	// byAncestor has plain processes, which have no cgroup of their own, and adopt their orphans instead.
	byAncestor map[proc.ID]*Owner
	// byServer has the shares that have their own, each with no container.
	byServer map[string]*Owner
}

func ownersOf(holders []ledger.Holder) owners {
	o := owners{map[string]*Owner{}, map[proc.ID]*Owner{}, map[proc.ID]*Owner{}, map[string]*Owner{}}
	for _, h := range holders {
		for _, share := range h.Shares {
			if !share.OwnServer {
				continue
			}
			for _, server := range fleet.ServersOf(h.Key(), share) {
				o.byServer[server.Name] = newOwner(h, ledger.Container{Share: share.Name})
			}
		}
		for _, c := range h.Containers {
			owner := newOwner(h, c)
			o.byFirstProcess[c.Process] = owner
			if c.Cgroup == "" || c.Cgroup == "/" {
				o.byAncestor[c.Process] = owner
			} else {
				o.byCgroup[c.Cgroup] = owner
			}
		}
	}
	return o
}

// current returns the present record of an earlier measurement's owner, or nil.
func (o owners) current(earlier *Owner) *Owner {
	if earlier == nil {
		return nil
	}
	return o.byFirstProcess[earlier.Container.Process]
}

func (o owners) ofCgroup(cgroup string) *Owner {
	// A container may make cgroups of its own below the one that it was given.
	for ; len(cgroup) > 1; cgroup = path.Dir(cgroup) {
		if owner := o.byCgroup[cgroup]; owner != nil {
			return owner
		}
	}
	return nil
}

func (o owners) of(info proc.Info) *Owner {
	cgroup, _ := proc.Cgroup(info.PID)
	if owner := o.ofCgroup(cgroup); owner != nil || len(o.byAncestor) == 0 {
		return owner
	}
	for range maxAncestors {
		if owner := o.byAncestor[info.ID]; owner != nil {
			return owner
		}
		var err error
		if info, err = proc.Lookup(info.Parent); err != nil {
			break
		}
	}
	return nil
}
