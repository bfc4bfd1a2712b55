package watchdog

import (
	"context"
	"maps"
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/mpsd/internal/canary"
)

const (
	// Each server is probed every probeInterval, and after a client's unclean end, but not twice within probeGap.
	probeInterval = 5 * time.Minute
	// probeGap is also long enough for a server that owns up to a fault to be seen doing so.
	probeGap = 3 * time.Second
)

// probeServers runs the canary against the GPU's servers until ctx ends.
func (w *watcher) probeServers(ctx context.Context) {
	for due := time.Now().Add(w.probeInterval); w.reprobe.Wait(ctx, time.Until(due)); wait.Sleep(ctx, w.probeGap) {
		w.mu.Lock()
		suspected := w.suspected
		w.suspected = map[string]bool{}
		w.mu.Unlock()
		all := time.Now().After(due)
		if all {
			due = time.Now().Add(w.probeInterval)
		}
		view := w.Hardware.View()
		g, _ := view.Find(w.uuid)
		pools := poolsOn(view, g)
		for _, name := range slices.Sorted(maps.Keys(pools)) { // The shared pool is first.
			if g.Broken == nil && (all || suspected[name]) {
				w.probe(ctx, pools[name], suspected[name])
			}
		}
	}
}

// probe has a server replaced if it fails the canary twice, while it says all along that it is sound.
func (w *watcher) probe(ctx context.Context, pool Pool, afterDeath bool) {
	before := pool.State()
	unchanged := func() bool {
		now := pool.State()
		return ctx.Err() == nil && now.Problem == nil && now.Server.Alive() && now.Server == before.Server && now.Faults == before.Faults
	}
	for range 2 {
		if !unchanged() {
			return
		}
		verdict := w.runCanary(ctx, pool, before.ServerUID)
		if verdict != canary.Failed && (verdict != canary.NotAdmitted || !before.MultiUser && !afterDeath) {
			return
		}
		w.Log.WithField("gpu", w.uuid).WithField("pool", pool.Name()).Warn("an MPS server has failed to serve a test client")
		pool.Recheck()
		wait.Sleep(ctx, w.probeGap)
	}
	if unchanged() {
		pool.MarkWedged(before.Server)
	}
}

// runCanary gives the canary a context only in memory and a slot that no share has booked.
func (w *watcher) runCanary(ctx context.Context, pool Pool, uid uint32) canary.Verdict {
	// Set before the measurement: a share that is booked later then waits at its gate, if it needs the room.
	w.probing.Store(true)
	defer w.probing.Store(false)
	bounded, cancel := context.WithTimeout(ctx, figuresTimeout)
	defer cancel()
	m, err := w.measureNow(bounded, w.uuid)
	if err != nil {
		return canary.Unknown
	}
	probe := canary.Probe{GPU: m.gpu.GPU.GPU, UID: uid, WithContext: m.hasRoomForCanary()}
	w.probing.Store(probe.WithContext)
	return w.startCanary(ctx, probe, pool.StartClient)
}

func (m *measurement) hasRoomForCanary() bool {
	_, claimed := overruns(m.booked, m.processes)
	outside, _ := Total(m.processes, func(p Process) bool { return p.Owner == nil })
	exited, _ := Total(m.exited, func(Process) bool { return true })
	slots := m.slots(m.processes)
	return claimed+outside+exited+canary.Memory <= m.capacity && slots.used+slots.reserved < slots.limit
}
