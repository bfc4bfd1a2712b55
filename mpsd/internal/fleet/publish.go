package fleet

import (
	"cmp"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/refusal"
)

func (f *Fleet) newView() View {
	view := View{Driver: f.record().Seen.Driver, Library: f.library, Pools: slices.Clone(f.pools)}
	f.showServers(&view)
	return view
}

// publishWithoutDriver shows the GPUs as they were last seen. cause is nil for a drain.
func (f *Fleet) publishWithoutDriver(cause error) {
	view, record := f.newView(), f.record()
	_ = f.checkNode(&view) // The driver's problem comes first.
	f.measurableSince = time.Time{}
	view.Problem = record.drainRefusal()
	if cause != nil {
		view.Problem, view.Fault = refusal.From(cause), problem.From(cause, problem.DriverError)
	}
	if before := f.View().Problem; before == nil || *before != *view.Problem {
		f.Log.WithField("reason", view.Problem.Reason).Warn(view.Problem.Detail)
	}
	for _, laid := range placement.Layout(record.Seen, f.Config) {
		laid.Closed = view.Problem
		view.GPUs = append(view.GPUs, GPU{GPU: laid, MPS: f.poolOf(laid.UUID), Broken: view.Problem})
	}
	f.store(view)
}

// publish shows each GPU in the pool that has it, which until that pool is empty may not be the one that should.
// The problems that it adds close a GPU and leave its pool running, as they may pass in a moment.
func (f *Fleet) publish(gpus []GPU, monitor Monitor) {
	before, view := f.View(), f.newView()
	nodeFailure := f.checkNode(&view)
	logNew(f.Log, view.Findings, before.Findings)
	if f.measurableSince.IsZero() {
		f.measurableSince = time.Now()
	}
	for _, g := range gpus {
		mode := f.modes[g.UUID]
		g.MPS, g.Exclusive = f.poolOf(g.UUID), mode.exclusive
		if mode.liftFailure != nil {
			g.NoOwnServer = refusal.New(refusal.NotReady,
				"it refused to leave EXCLUSIVE_PROCESS (%v), which allows only one MPS server; use isolation: shared", mode.liftFailure)
		}
		switch {
		case g.Unusable != "":
		case g.MPS != nil:
			g.Pool = g.MPS.Name()
		case g.Closed == nil:
			g.closeFor(problem.GPUNotReady.New("it joins the pool %q once that pool's shares have ended", g.Pool).
				WithRemedy("wait, or drain the node and undo the drain"))
		}
		if g.MPS != nil && g.Broken == nil {
			g.closeFor(f.checkMeasured(g.UUID, monitor))
		}
		if g.Unusable == "" && g.Closed == nil && nodeFailure != nil {
			g.Closed = refusal.From(nodeFailure)
		}
		if finding := mode.finding(g); finding != nil {
			g.Findings = append(g.Findings, finding)
		}
		was, _ := before.Find(g.UUID)
		f.logChanges(g, was)
		view.GPUs = append(view.GPUs, g)
	}
	f.store(view)
}

func (f *Fleet) logChanges(g, was GPU) {
	log := f.Log.WithField("gpu", g.UUID)
	if closedCause(g) != "" && closedCause(g) != closedCause(was) {
		log.WithField("cause", closedCause(g)).Warn("a GPU takes no new shares")
	}
	stale := slices.DeleteFunc(slices.Clone(g.Findings), func(p *problem.Problem) bool { return !p.Of(problem.CDISpecStale) })
	logNew(log, stale, was.Findings)
}

func logNew(log logrus.FieldLogger, findings, before []*problem.Problem) {
	for _, finding := range findings {
		if !slices.ContainsFunc(before, func(old *problem.Problem) bool { return *old == *finding }) {
			log.WithField("code", finding.Code).Warn(finding.Error())
		}
	}
}

func closedCause(g GPU) string {
	if refused := cmp.Or(g.Closed, g.Broken, g.NoCDI); refused != nil {
		return refused.Detail
	}
	return g.Unusable
}
