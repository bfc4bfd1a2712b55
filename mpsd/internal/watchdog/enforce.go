package watchdog

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/shares"
)

// enforcer acts on one GPU's measurements, one at a time.
type enforcer struct {
	*Watchdog
	busy atomic.Bool
	// logged has the shares that were over in the last measurement, so that each overrun is logged once.
	logged map[ShareID]bool
}

// start acts on a measurement in the background. After a kill it asks for another, as one kill may not be enough.
func (e *enforcer) start(ctx context.Context, g fleet.GPU, m Measurement) {
	e.busy.Store(true)
	go func() {
		killed := e.recoverPool(ctx, g, m)
		if !killed {
			killed = e.killOverrunner(ctx, g, m)
		}
		e.busy.Store(false)
		if killed {
			e.remeasure.Fire()
		}
	}()
}

// killOverrunner kills at most one process, and reports whether it did.
func (e *enforcer) killOverrunner(ctx context.Context, g fleet.GPU, m Measurement) bool {
	booked := m.bookedOn(g.UUID)
	over, claimed := overruns(booked, m.Usage[g.UUID])
	e.logNewOverruns(g, over)
	if len(over) > 0 {
		// A process on several GPUs may have been killed for another since it was measured.
		over, claimed = overruns(booked, slices.DeleteFunc(slices.Clone(m.Usage[g.UUID]), func(p Process) bool { return !p.Alive() }))
	}
	if !mustAct(e.Enforcement, over, claimed, g.Usable) {
		return false
	}
	rule := "other shares have booked that room"
	if e.Enforcement == config.Strict {
		rule = "enforcement is strict"
	}
	worst := over[0]
	return e.kill(ctx, g, worst.newest, api.CauseOverrun, fmt.Sprintf(
		"its share uses %s of %s but booked %s, and %s; ask for more memory, or use less", worst.used, g.Name(g.Index), worst.booked, rule))
}

func (e *enforcer) logNewOverruns(g fleet.GPU, over []overrun) {
	now := map[ShareID]bool{}
	for _, o := range over {
		owner := o.newest.Owner
		now[owner.Share] = true
		if !e.logged[owner.Share] {
			shares.LogFor(e.Log, owner.Holder).WithFields(logrus.Fields{
				"gpu": g.UUID, "booked": o.booked.String(), "used": o.used.String(),
			}).Warn("a share uses more memory than it booked")
		}
	}
	e.logged = now
}
