package watchdog

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/shares"
)

const (
	// maxLookups is how many processes are read at one time, so that those that are stuck don't add up their deadlines.
	maxLookups = 16
	// settleTime tells an outsider from a share's process that is exiting, and has left its cgroup.
	settleTime = 2 * time.Second
	// recheckAfter is how long a share's process that NVML lists exactly as before is taken to be the same one, to save reading /proc.
	recheckAfter = 10 * time.Second
)

var errNoDriver = errors.New("the driver can't be asked")

// Driver is what the watchdog asks of NVML. A gpu.Library is one.
type Driver interface {
	Processes(uuid string) ([]gpu.Process, error)
	Busy(uuid string) (int, error)
}

// driverOf returns nil while the driver can't be asked.
func driverOf(view *fleet.View) Driver {
	if view.Library == nil || view.Problem != nil {
		return nil
	}
	return view.Library
}

// measurement is what ran on one GPU at one moment, with the shares of that moment. It is never changed once published.
type measurement struct {
	view     *fleet.View
	gpu      fleet.GPU
	listedAt time.Time
	// processes are alive, oldest first. exited are those whose memory the driver has yet to release,
	// and those that are too young to be sure that they are the ones that NVML listed.
	processes, exited []Process
	busy              *int
	booked            map[ShareID]size.MiB
	// capacity is the memory that the GPU's shares may come to.
	capacity size.MiB
}

// Process is a process on a GPU.
type Process struct {
	proc.Info
	Use gpu.Process
	// Owner is nil if it is in no share.
	Owner *Owner

	// checkedAt is when /proc last showed it alive, and outsideSince when it was first seen in no share.
	checkedAt, outsideSince time.Time
	// unkillable means that it is stuck in the kernel, or has outlasted SIGKILL.
	unkillable bool
}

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

func byAge(a, b Process) int { return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.PID, b.PID)) }

// measure asks NVML what runs on a GPU, and finds each process's share. before may be nil.
func (w *Watchdog) measure(view *fleet.View, g fleet.GPU, before *measurement) (*measurement, error) {
	driver := w.driverOf(view)
	if driver == nil {
		return nil, errNoDriver
	}
	began := proc.Now()
	listed, err := driver.Processes(g.UUID)
	if err != nil {
		return nil, err
	}
	m := &measurement{view: view, gpu: g, listedAt: time.Now(), processes: []Process{}}
	if percent, err := driver.Busy(g.UUID); err == nil {
		m.busy = &percent
	} else if errors.Is(err, gpu.ErrHung) {
		return nil, err // The list is too old by now.
	}
	// Read after the list: a container is recorded before it runs, and freed only after it has exited.
	holders := w.Bookings.Holders()
	m.booked, m.capacity = bookingsOn(g, holders)
	if len(listed) > 0 {
		m.attribute(listed, ownersOf(holders), before, began)
	}
	return m, nil
}

// attribute adds the listed processes, each with its owner. began is the clock tick before the list.
func (m *measurement) attribute(listed []gpu.Process, owners owners, before *measurement, began uint64) {
	earlier := map[int]Process{}
	if before != nil {
		for _, p := range slices.Concat(before.exited, before.processes) {
			earlier[p.PID] = p
		}
	}
	daemons := map[int]bool{}
	for _, pool := range m.view.Pools {
		daemons[pool.State().Daemon.PID] = true
	}
	delete(daemons, 0)

	found, errs := make([]Process, len(listed)), make([]error, len(listed))
	var lookups errgroup.Group
	lookups.SetLimit(maxLookups)
	for i, use := range listed {
		p := earlier[use.PID]
		p.Owner = owners.current(p.Owner)
		if p.Owner != nil && p.Use == use && time.Since(p.checkedAt) < recheckAfter {
			found[i] = p
			continue
		}
		lookups.Go(func() error {
			found[i], errs[i] = identify(use, p, owners)
			return nil
		})
	}
	_ = lookups.Wait() // Each has its own error.
	for i, p := range found {
		switch {
		case daemons[p.Parent]:
		// One that is younger than the list may only have the pid of the process that was listed.
		case errs[i] != nil || p.Start >= began:
			p.checkedAt = time.Time{}
			m.exited = append(m.exited, p)
		default:
			m.processes = append(m.processes, p)
		}
	}
	slices.SortFunc(m.processes, byAge)
}

// identify fails if the process has exited. earlier is the process that had its pid in the last measurement, if one did.
func identify(use gpu.Process, earlier Process, owners owners) (Process, error) {
	info, err := proc.Lookup(use.PID)
	p := Process{Info: info, Use: use, unkillable: err != nil}
	if err != nil {
		p.Info, p.PID = earlier.Info, use.PID
	} else {
		p.checkedAt = time.Now()
	}
	if p.ID == earlier.ID {
		p.Owner, p.outsideSince = earlier.Owner, earlier.outsideSince
	}
	if errors.Is(err, os.ErrProcessDone) {
		return p, err
	}
	if p.Owner == nil {
		p.Owner = owners.of(p.Info)
	}
	if p.Owner != nil {
		p.outsideSince = time.Time{}
		return p, nil
	}
	if err == nil && !p.Alive() {
		return p, os.ErrProcessDone
	}
	if p.outsideSince.IsZero() {
		p.outsideSince = time.Now()
	}
	return p, nil
}

// bookingsOn returns what each share has booked on a GPU, and the memory that they may come to.
// That is no less than when their containers started, whatever the config says now.
func bookingsOn(g fleet.GPU, holders []ledger.Holder) (booked map[ShareID]size.MiB, capacity size.MiB) {
	booked, capacity = map[ShareID]size.MiB{}, g.Usable
	var sum size.MiB
	for _, h := range holders {
		for _, share := range h.Shares {
			for _, slice := range share.Slices {
				if slice.UUID != g.UUID {
					continue
				}
				booked[ShareID{h.Key(), share.Name}], sum = slice.Memory, sum+slice.Memory
				for _, c := range h.Containers {
					if c.Share == share.Name && c.Reserve > 0 {
						capacity = max(capacity, g.Memory-c.Reserve)
					}
				}
			}
		}
	}
	if capacity == 0 || capacity < sum { // The config has changed, and no record says from what.
		capacity = max(sum, g.Memory-config.Default().ReserveMemory)
	}
	return booked, capacity
}

// outsiders returns what placement must not offer, although nobody has booked it.
func (m *measurement) outsiders() (all []shares.Outsider) {
	hasSlot := map[ShareID]bool{}
	for _, p := range m.processes {
		switch {
		case p.Owner == nil:
			all = append(all, shares.Outsider{Process: p.ID, GPU: m.gpu.UUID, Memory: p.Use.Memory, Client: p.Use.Client})
		case !p.Use.Client:
		case m.booked[p.Owner.Share] > 0 && !hasSlot[p.Owner.Share]:
			hasSlot[p.Owner.Share] = true
		default:
			all = append(all, shares.Outsider{Process: p.ID, GPU: m.gpu.UUID, Client: true, InShare: true})
		}
	}
	return all
}

// isOutsider matches a process that is in no share, and has been for too long to be a share's that is exiting.
func isOutsider(p Process) bool { return p.Owner == nil && time.Since(p.outsideSince) > settleTime }
