package watchdog

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
)

// identifyAll finds each listed process's owner.
func (w *Watchdog) identifyAll(listed []gpu.Process, owners owners, before *measurement) []Process {
	earlier := map[int]Process{}
	if before != nil {
		for _, p := range slices.Concat(before.exited, before.processes) {
			earlier[p.PID] = p
		}
	}
	found := make([]Process, len(listed))
	var lookups errgroup.Group
	lookups.SetLimit(maxLookups)
	for i, use := range listed {
		p := earlier[use.PID]
		current := owners.current(p.Owner)
		if current != nil && p.Use == use && time.Since(p.checkedAt) < recheckAfter && !w.Guardian.Holds(p.ID) {
			found[i], found[i].Owner = p, current
			continue
		}
		lookups.Go(func() error {
			found[i] = identify(use, p, owners)
			return nil
		})
	}
	_ = lookups.Wait() // None fails.
	return found
}

// identify looks a process up. earlier is the one that had its pid in the last measurement, if one did.
func identify(use gpu.Process, earlier Process, owners owners) Process {
	info, err := proc.Lookup(use.PID)
	p := Process{Info: info, Use: use, unkillable: err != nil}
	if err != nil {
		p.Info, p.PID = earlier.Info, use.PID
	} else {
		p.checkedAt = time.Now()
	}
	if p.ID == earlier.ID {
		p.Owner, p.outsideSince = owners.current(earlier.Owner), earlier.outsideSince
	}
	dead := errors.Is(err, os.ErrProcessDone)
	if p.Owner == nil && !dead {
		p.Owner = owners.of(p.Info)
		dead = p.Owner == nil && err == nil && !p.Alive()
	}
	switch {
	case dead:
		p.deadSince = cmp.Or(earlier.deadSince, time.Now())
		if p.ID == earlier.ID { // Its container may have been replaced since.
			p.Owner = cmp.Or(p.Owner, earlier.Owner)
		}
	case p.Owner != nil:
		p.outsideSince = time.Time{}
	default:
		p.outsideSince = cmp.Or(p.outsideSince, time.Now())
	}
	return p
}

// sort adds each process to the living or the exited. began is the clock tick before the list.
// Memory that is still listed long after its process's death is in use again.
func (m *measurement) sort(found []Process, owners owners, began uint64, longAfter time.Duration) {
	shared, own := m.daemons()
	for _, p := range found {
		server, isServer := own[p.Parent]
		switch dead := !p.deadSince.IsZero(); {
		case shared[p.Parent] || isCanary(p.Info):
		case isServer && !dead && owners.byServer[server] != nil:
			// More than that is not the tenant's doing.
			p.Owner, p.Use.Memory, p.unkillable, p.isServer = owners.byServer[server], min(p.Use.Memory, booking.ServerMemory), true, true
			m.processes = append(m.processes, p)
		case dead && time.Since(p.deadSince) > longAfter:
			p.Owner, p.unkillable, p.inherited = owners.current(p.Owner), true, true
			m.processes = append(m.processes, p)
		// One that is younger than the list may only have the pid of the process that was listed.
		case dead || isServer || p.Start >= began:
			p.checkedAt = time.Time{}
			m.exited = append(m.exited, p)
		default:
			m.processes = append(m.processes, p)
		}
	}
	slices.SortFunc(m.processes, byAge)
}

// daemons returns the pids of the shared pools' control daemons, and those of the shares' own with their names.
func (m *measurement) daemons() (shared map[int]bool, own map[int]string) {
	shared, own = map[int]bool{}, map[int]string{}
	for _, pool := range m.view.Pools {
		shared[pool.State().Daemon.PID] = true
	}
	for _, pool := range slices.AppendSeq(slices.Clone(m.view.Stopping), maps.Values(m.view.Servers)) {
		own[pool.State().Daemon.PID] = pool.Name()
	}
	delete(shared, 0)
	delete(own, 0)
	return shared, own
}
