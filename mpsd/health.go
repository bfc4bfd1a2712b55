package mpsd

import (
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
)

// stuckAfter is longer than a reconcile takes with every call to NVML and MPS at its deadline.
const stuckAfter = 2 * time.Minute

// faultShownFor is how long the node has a finding after a fault that followed another share's death.
const faultShownFor = time.Hour

// livenessFailure returns a problem that a restart of mpsd may cure, or nil. A node with no driver is alive, and not ready.
func (d *daemon) livenessFailure() *problem.Problem {
	d.shares.InUse(nil) // It doesn't return if admission is stuck.
	if d.fleet.SinceReconcile() > stuckAfter {
		return problem.MPSDStuck.New("mpsd has not finished checking the GPUs for %s", stuckAfter)
	}
	return d.socketLost.Load()
}

// findings returns the problems of the node as a whole, but for the driver's. The first result keeps every share from starting.
func (d *daemon) findings(view *fleet.View) (fatal *problem.Problem, all []*problem.Problem) {
	fatal = d.livenessFailure()
	all = slices.Concat([]*problem.Problem{fatal, d.configProblem, d.guardian.State().Problem}, view.Findings)
	return fatal, slices.DeleteFunc(all, func(p *problem.Problem) bool { return p == nil })
}

// faultSpread names the latest holder whose client's death was followed by a fault in another's, or is nil.
func faultSpread(kills []api.KillEvent) *problem.Problem {
	for _, kill := range slices.Backward(kills) {
		if kill.After != (api.Holder{}) && kill.After != kill.Holder && time.Since(kill.At) < faultShownFor {
			return problem.FaultSpread.New("at %s, a fault ended other processes just after a client of %s had died",
				kill.At.Format(time.TimeOnly), kill.After)
		}
	}
	return nil
}
