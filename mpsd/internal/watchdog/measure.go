package watchdog

import (
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
)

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

// Measurement is what ran on the GPUs at one moment, with the shares of that moment.
type Measurement struct {
	// Usage has each GPU's processes by its UUID, MPS's servers aside. A GPU that NVML didn't answer for is absent.
	Usage map[string][]Process
	// Busy has the GPUs for which NVML says how busy they are.
	Busy map[string]int

	// failures has NVML's error for each GPU that is absent from Usage.
	failures map[string]error
	view     *fleet.View
	booked   map[ShareID][]booking.Slice
}

// Process is a live process on a GPU.
type Process struct {
	proc.Info
	Use gpu.Process
	// Owner is nil if it is in no share.
	Owner *Owner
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

// measure asks NVML what runs on each GPU, and finds each process's share.
func (w *Watchdog) measure(view *fleet.View) Measurement {
	m := Measurement{
		Usage: map[string][]Process{}, Busy: map[string]int{}, failures: map[string]error{},
		view: view, booked: map[ShareID][]booking.Slice{},
	}
	began := proc.Now()
	listed := map[string][]gpu.Process{}
	if driver := w.driverOf(view); driver != nil {
		for _, g := range view.GPUs {
			processes, err := driver.Processes(g.UUID)
			if err != nil {
				m.failures[g.UUID] = err
				continue
			}
			listed[g.UUID] = processes
			if percent, err := driver.Busy(g.UUID); err == nil {
				m.Busy[g.UUID] = percent
			}
		}
	}
	// Read after the lists: a container is recorded before it runs, and freed only after it has exited.
	holders := w.Bookings.Holders()
	for _, h := range holders {
		for _, share := range h.Shares {
			m.booked[ShareID{h.Key(), share.Name}] = share.Slices
		}
	}
	owners := ownersOf(holders)
	daemons := map[int]bool{}
	for _, pool := range view.Pools {
		daemons[pool.State().Daemon.PID] = true
	}
	delete(daemons, 0)

	for uuid, processes := range listed {
		m.Usage[uuid] = []Process{}
		for _, use := range processes {
			info, err := proc.Find(use.PID)
			// One that is younger than the list may only have the pid of the process that was listed.
			if err != nil || info.Start >= began || daemons[info.Parent] {
				continue
			}
			if p := (Process{info, use, owners.of(info)}); p.Owner != nil || info.Alive() {
				m.Usage[uuid] = append(m.Usage[uuid], p)
			}
		}
	}
	return m
}

// bookedOn returns what each share has booked on a GPU.
func (m Measurement) bookedOn(uuid string) map[ShareID]size.MiB {
	booked := map[ShareID]size.MiB{}
	for share, slices := range m.booked {
		for _, slice := range slices {
			if slice.UUID == uuid {
				booked[share] = slice.Memory
			}
		}
	}
	return booked
}
