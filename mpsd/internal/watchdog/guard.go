package watchdog

import (
	"context"
	"maps"
	"os"
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/mpsd/internal/canary"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
)

const (
	// guardInterval bounds the time for which a new client is unguarded.
	guardInterval = 100 * time.Millisecond
	// samplePeriod is NVML's longest. An earlier figure for a card's work may be from before a client's last kernel.
	samplePeriod = time.Second + guardInterval
	// deathsKept outlasts the longest hold, and then the canary's two tries.
	deathsKept = 2 * time.Minute
)

// Guardian keeps dead clients' descriptors open. A guardian.Supervisor is one.
type Guardian interface {
	Guard(uuid string, clients []proc.ID)
	Holds(client proc.ID) bool
	Active() bool
}

// mpsClient is a process that NVML lists as one of a GPU's MPS clients. The watchdog's mu guards it.
type mpsClient struct {
	proc.Info
	owner *Owner
	// diedAt is set if it may have died with work queued.
	diedAt time.Time
	// harmless means that none of its work can be running on this GPU, so the guardian may let go.
	harmless bool
}

func isCanary(p proc.Info) bool { return p.Name == canary.Name && p.Parent == os.Getpid() }

// guardClients tells the guardian of the GPU's clients until ctx ends.
func (w *watcher) guardClients(ctx context.Context) {
	for ctx.Err() == nil {
		view, latest := w.Hardware.View(), w.latest(w.uuid)
		g, _ := view.Find(w.uuid)
		listed := w.followClients(view, g)
		if listed > 0 || latest.last == nil || len(latest.last.booked) > 0 {
			w.reguard.Wait(ctx, guardInterval)
			continue
		}
		select { // A container's gate has the GPU measured.
		case <-latest.next:
		case <-ctx.Done():
		}
	}
}

// followClients returns how many clients the GPU has. While they can't be listed, the guardian keeps those that it has.
func (w *watcher) followClients(view *fleet.View, g fleet.GPU) int {
	driver := w.driverOf(view)
	if driver == nil {
		return 0
	}
	pids, err := driver.Clients(w.uuid)
	if err != nil {
		return 0
	}
	w.mu.Lock()
	clients := maps.Clone(w.clients)
	w.mu.Unlock()
	now := map[int]*mpsClient{}
	for _, pid := range pids {
		if c := clients[pid]; c != nil {
			now[pid] = c
		} else if info, err := proc.Lookup(pid); err == nil && !isCanary(info) {
			now[pid] = &mpsClient{Info: info}
			w.remeasure.Fire() // To learn its share while it lives.
		}
	}
	maps.DeleteFunc(clients, func(pid int, _ *mpsClient) bool { return now[pid] != nil })
	if w.noteDeaths(now) {
		if busy, err := driver.Busy(w.uuid); err == nil && busy == 0 {
			w.noteIdle()
		}
	}
	for _, c := range clients {
		w.noteEnd(view, g, c)
	}
	w.Guardian.Guard(w.uuid, w.clientsToGuard())
	return len(pids)
}

// noteDeaths takes the present clients, and reports whether one has been dead for long enough to go by the card's figure.
func (w *watcher) noteDeaths(clients map[int]*mpsClient) (mayBeIdle bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.clients = clients
	if m := w.attempt.last; m != nil {
		for _, listed := range [][]Process{m.processes, m.exited} {
			for _, p := range listed {
				if c := clients[p.PID]; c != nil && c.ID == p.ID && p.Owner != nil {
					c.owner = p.Owner
				}
			}
		}
	}
	for _, c := range clients {
		if c.diedAt.IsZero() && !c.harmless && w.Guardian.Holds(c.ID) {
			w.addDeathLocked(c)
			w.remeasure.Fire()
		}
		mayBeIdle = mayBeIdle || c.isOverdue()
	}
	return mayBeIdle
}

func (c *mpsClient) isOverdue() bool {
	return !c.harmless && !c.diedAt.IsZero() && time.Since(c.diedAt) > samplePeriod
}

func (w *watcher) noteIdle() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, c := range w.clients {
		c.harmless = c.harmless || c.isOverdue()
	}
}

// noteEnd is for a client that NVML no longer lists. Unless it is known to have given up its context, its server is checked.
func (w *watcher) noteEnd(view *fleet.View, g fleet.GPU, c *mpsClient) {
	w.mu.Lock()
	if c.diedAt.IsZero() && !c.harmless && !w.Guardian.Active() {
		w.addDeathLocked(c)
	}
	unclean, owner := !c.diedAt.IsZero(), c.owner
	if unclean {
		w.suspected[owner.serverOn(w.uuid)] = true
	}
	w.mu.Unlock()
	if pool := poolOf(view, g, owner); unclean && pool != nil {
		pool.Recheck()
		w.reprobe.Fire()
	}
}

func (w *watcher) addDeathLocked(c *mpsClient) {
	c.diedAt = time.Now()
	w.deaths = append(slices.DeleteFunc(w.deaths, func(old *mpsClient) bool { return time.Since(old.diedAt) > deathsKept }), c)
}

func (w *watcher) clientsToGuard() (ids []proc.ID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, pid := range slices.Sorted(maps.Keys(w.clients)) {
		if c := w.clients[pid]; !c.harmless {
			ids = append(ids, c.ID)
		}
	}
	return ids
}

// letGo has the guardian let go of a process whose work has been stopped, so that its memory is free as soon as it ends.
func (w *Watchdog) letGo(id proc.ID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, watcher := range w.watchers {
		if c := watcher.clients[id.PID]; c != nil && c.ID == id {
			c.harmless = true
			watcher.reguard.Fire()
		}
	}
}
