// Package watchdog measures what each share really uses, and kills processes: those
// that take a neighbour's memory, those that keep a pool from recovering,
// and those in the way of a forced drain. Each is told why. It never kills a
// process that is in no share, unless that process is a client of a faulted pool.
//
// One goroutine measures. Each GPU is enforced in another, so a kill that blocks holds up only its own GPU.
package watchdog

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/singleflight"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/shares"
)

const (
	measureInterval = time.Second
	// startupInterval has outsiders' memory known by the time that MPS is ready.
	startupInterval = 10 * time.Millisecond
)

// Hardware is the node's GPUs. A fleet.Fleet is one.
type Hardware interface {
	View() *fleet.View
	ErredSince(fleet.GPU, time.Time) bool
	Recheck()
}

// Bookings is the node's shares. A shares.Registry is one.
type Bookings interface {
	Holders() []ledger.Holder
	SetOutsiders([]shares.Outsider)
}

// Options are what a Watchdog works with.
type Options struct {
	Enforcement config.Enforcement
	Hardware    Hardware
	Bookings    Bookings
	Log         logrus.FieldLogger
	// OnKill hears of each process that is killed.
	OnKill func(api.Cause)
}

// Report is the latest measurement, and the kills so far.
type Report struct {
	Measurement
	// Overruns counts each share's processes that were killed for using too much.
	Overruns map[ShareID]int
	Kills    []api.KillEvent
}

// Watchdog watches a node's GPUs.
type Watchdog struct {
	Options
	driverOf  func(*fleet.View) Driver
	remeasure wait.Trigger
	// kills makes one kill of a process that two GPUs' enforcers pick.
	kills singleflight.Group

	mu         sync.Mutex
	report     Report
	measuredAt map[string]time.Time
}

// New returns a watchdog that has not measured yet.
func New(options Options) *Watchdog {
	return &Watchdog{
		Options: options, driverOf: driverOf, remeasure: wait.NewTrigger(),
		report: Report{Overruns: map[ShareID]int{}}, measuredAt: map[string]time.Time{},
	}
}

// Report returns the latest report, which is never changed afterwards.
func (w *Watchdog) Report() Report {
	w.mu.Lock()
	defer w.mu.Unlock()
	return Report{w.report.Measurement, maps.Clone(w.report.Overruns), slices.Clone(w.report.Kills)}
}

// Measured says when a GPU's processes were last listed, and why the latest attempt failed, if it did.
func (w *Watchdog) Measured(uuid string) (time.Time, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.measuredAt[uuid], w.report.failures[uuid]
}

// Run measures every second, and at once after a kill, until ctx ends.
func (w *Watchdog) Run(ctx context.Context) {
	enforcers := map[string]*enforcer{}
	for ctx.Err() == nil {
		view := w.Hardware.View()
		// Only an enforcer that is idle now gets the measurement: one that overlaps a kill may not show the room that the kill freed.
		var idle []fleet.GPU
		for _, g := range view.GPUs {
			if enforcers[g.UUID] == nil {
				enforcers[g.UUID] = &enforcer{Watchdog: w}
			}
			if !enforcers[g.UUID].busy.Load() {
				idle = append(idle, g)
			}
		}
		m := w.measure(view)
		w.publish(m)
		for _, g := range idle {
			enforcers[g.UUID].start(ctx, g, m)
		}
		interval := measureInterval
		if view.Starting {
			interval = startupInterval
		}
		w.remeasure.Wait(ctx, interval)
	}
}

func (w *Watchdog) publish(m Measurement) {
	var outsiders []shares.Outsider
	for uuid, processes := range m.Usage {
		for _, p := range processes {
			if p.Owner == nil {
				outsiders = append(outsiders, shares.Outsider{Process: p.ID, GPU: uuid, Memory: p.Use.Memory})
			}
		}
	}
	w.Bookings.SetOutsiders(outsiders)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.report.Measurement = m
	for uuid := range m.Usage {
		w.measuredAt[uuid] = time.Now()
	}
	maps.DeleteFunc(w.report.Overruns, func(share ShareID, _ int) bool {
		_, held := m.booked[share]
		return !held
	})
}
