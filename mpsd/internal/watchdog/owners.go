package watchdog

import (
	"cmp"
	"path"
	"slices"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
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
}

// Process is a live process on a GPU.
type Process struct {
	proc.Info
	Use gpu.Process
	// Owner is nil if it is in no share.
	Owner *Owner
}

// Usage has each GPU's processes by its UUID, MPS's servers aside. A GPU that NVML didn't answer for is absent.
type Usage map[string][]Process

// Total sums the memory of the processes that match, and reports whether NVML had a figure for each.
func Total(processes []Process, matches func(Process) bool) (used size.MiB, known bool) {
	known = true
	for _, p := range processes {
		if matches(p) {
			used, known = used+p.Use.Memory, known && !p.Use.Unknown
		}
	}
	return used, known
}

// In matches a share's processes.
func In(share ShareID) func(Process) bool {
	return func(p Process) bool { return p.Owner != nil && p.Owner.Share == share }
}

// owners finds the container that a process belongs to.
type owners struct {
	byCgroup map[string]*Owner
	// byAncestor has plain processes, which have no cgroup of their own, and adopt their orphans instead.
	byAncestor map[proc.ID]*Owner
}

func ownersOf(holders []ledger.Holder) owners {
	o := owners{map[string]*Owner{}, map[proc.ID]*Owner{}}
	for _, h := range holders {
		for _, c := range h.Containers {
			owner := &Owner{ShareID{h.Key(), c.Share}, h.Holder, c}
			if c.Cgroup == "" || c.Cgroup == "/" {
				o.byAncestor[c.Process] = owner
			} else {
				o.byCgroup[c.Cgroup] = owner
			}
		}
	}
	return o
}

// has reports whether a container is still on record.
func (o owners) has(owner *Owner) bool {
	if owner == nil {
		return false
	}
	now := cmp.Or(o.byCgroup[owner.Container.Cgroup], o.byAncestor[owner.Container.Process])
	return now != nil && *now == *owner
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
		if info, err = proc.Find(info.Parent); err != nil {
			break
		}
	}
	return nil
}

// measure asks NVML what runs on each GPU, and returns that with the holders that it was attributed to.
// A share's process that NVML lists exactly as it did in last is not looked up again, which is most of a look's cost.
func (w *Watchdog) measure(view *fleet.View, last Usage) (Usage, []ledger.Holder) {
	began := proc.Now()
	listed := map[string][]gpu.Process{}
	for _, g := range view.GPUs {
		if view.Library == nil || view.Problem != nil {
			break
		}
		if processes, err := view.Library.Processes(g.UUID); err == nil {
			listed[g.UUID] = processes
		}
	}
	// Read after the lists: a container is recorded before it runs, and freed only after it has ended.
	holders := w.Shares.Holders()
	known := ownersOf(holders)
	daemons := map[int]bool{}
	for _, pool := range view.Pools {
		daemons[pool.State().Daemon.PID] = true
	}
	delete(daemons, 0)

	usage := Usage{}
	for uuid, processes := range listed {
		usage[uuid] = make([]Process, 0, len(processes))
		for _, use := range processes {
			if i := slices.IndexFunc(last[uuid], func(p Process) bool { return p.Use == use }); i >= 0 && known.has(last[uuid][i].Owner) {
				usage[uuid] = append(usage[uuid], last[uuid][i])
				continue
			}
			info, err := proc.Find(use.PID)
			// One that is younger than the list may only have the pid of the process that was listed.
			if err != nil || info.Start >= began || daemons[info.Parent] {
				continue
			}
			if p := (Process{info, use, known.of(info)}); p.Owner != nil || info.Alive() {
				usage[uuid] = append(usage[uuid], p)
			}
		}
	}
	return usage, holders
}
