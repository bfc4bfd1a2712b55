// Package watchdog measures what each share really uses, and ends processes: those
// that take a neighbour's memory, those that keep a pool from recovering,
// and those in the way of a forced drain. Each is told why. It never ends a
// process that is in no share, unless that process is a client of a faulted pool.
package watchdog

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/shares"
)

const lookInterval = time.Second

// Options are what a Watchdog works with.
type Options struct {
	Enforcement config.Enforcement
	Fleet       *fleet.Fleet
	Shares      *shares.Registry
	Log         logrus.FieldLogger
	// OnEnding hears of each process that is ended.
	OnEnding func(api.Cause)
}

// Report is the result of the latest look. It is never changed once returned.
type Report struct {
	Usage Usage
	// Busy has the GPUs for which NVML says how busy they are.
	Busy map[string]int
	// Overruns counts each share's processes that were ended for using too much.
	Overruns map[ShareID]int
	Ended    []api.KillEvent
}

// Watchdog watches a node's GPUs.
type Watchdog struct {
	Options
	// over has the overruns that have been logged, so that each is logged once. Only Run uses it.
	over map[overrunID]bool

	mu     sync.Mutex
	report Report
}

type overrunID struct {
	share ShareID
	gpu   string
}

// New returns a watchdog that has not looked yet.
func New(options Options) *Watchdog { return &Watchdog{Options: options} }

// Report returns the latest report.
func (w *Watchdog) Report() Report {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.report
}

// Run looks every second until ctx ends.
func (w *Watchdog) Run(ctx context.Context) {
	const startPoll = 10 * time.Millisecond
	var last Usage
	for ctx.Err() == nil {
		view, next := w.Fleet.View(), lookInterval
		if view.Starting {
			next = startPoll // Outsiders' memory must be known by the time that MPS is ready.
		}
		usage, holders := w.measure(view, last)
		last = usage
		w.publish(view, usage, holders)
		if w.recoverPools(ctx, view, usage) || w.endBypassers(ctx, view, usage) || w.enforce(ctx, view, usage, holders) {
			last, next = nil, 0 // Measure again: one process may not have been enough.
		}
		wait.Sleep(ctx, next)
	}
}

func (w *Watchdog) publish(view *fleet.View, usage Usage, holders []ledger.Holder) {
	var outsiders []shares.Outsider
	busy := map[string]int{}
	for uuid, processes := range usage {
		for _, p := range processes {
			if p.Owner == nil {
				outsiders = append(outsiders, shares.Outsider{Process: p.ID, GPU: uuid, Memory: p.Use.Memory})
			}
		}
		if percent, err := view.Library.Busy(uuid); err == nil {
			busy[uuid] = percent
		}
	}
	if w.Shares.Rebuilding() == nil {
		w.Shares.SetOutsiders(outsiders)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.report.Usage, w.report.Busy = usage, busy
	if len(w.report.Overruns) > 0 {
		held := map[string]bool{}
		for _, h := range holders {
			held[h.Key()] = true
		}
		w.report.Overruns = maps.Clone(w.report.Overruns)
		maps.DeleteFunc(w.report.Overruns, func(share ShareID, _ int) bool { return !held[share.Holder] })
	}
}

// enforce ends at most one process, and reports whether it did.
func (w *Watchdog) enforce(ctx context.Context, view *fleet.View, usage Usage, holders []ledger.Holder) bool {
	logged := w.over
	w.over = map[overrunID]bool{}
	var acts []func() bool
	for _, g := range view.GPUs {
		if len(usage[g.UUID]) == 0 {
			continue
		}
		over, claimed := overruns(bookingsOn(g.UUID, holders), usage[g.UUID])
		for _, o := range over {
			id := overrunID{o.newest.Owner.Share, g.UUID}
			if w.over[id] = true; !logged[id] {
				shares.LogFor(w.Log, o.newest.Owner.Holder).WithFields(logrus.Fields{
					"gpu": g.UUID, "booked": o.booked.String(), "used": o.used.String(),
				}).Warn("a share uses more memory than it booked")
			}
		}
		if mustAct(w.Enforcement, over, claimed, g.Usable) {
			acts = append(acts, func() bool { return w.end(ctx, g, over[0].newest, api.CauseOverrun, w.explain(g, over[0])) })
		}
	}
	// A process that can't be killed, as it is paused or stuck in the driver, must not shield those on other GPUs.
	return slices.ContainsFunc(acts, func(act func() bool) bool { return act() })
}

func (w *Watchdog) explain(g fleet.GPU, o overrun) string {
	why := "other shares have booked that room"
	if w.Enforcement == config.Strict {
		why = "enforcement is strict"
	}
	return fmt.Sprintf("its share uses %s of %s but booked %s, and %s; ask for more memory, or use less",
		o.used, g.Name(g.Index), o.booked, why)
}
