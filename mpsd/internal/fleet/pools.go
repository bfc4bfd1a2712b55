package fleet

import (
	"cmp"
	"context"
	"path/filepath"
	"reflect"
	"slices"

	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/mpsd/internal/mps"
)

var errChanging = refusal.New(refusal.NotReady, "its pool is being started again with other GPUs")

// reconcilePools makes the running pools what they should be. A pool changes only while it is empty.
func (f *Fleet) reconcilePools(ctx context.Context, gpus []GPU, bookings Bookings) {
	wanted, before := f.wantedPools(gpus), len(f.pools)
	for _, pool := range slices.Clone(f.pools) {
		i := slices.IndexFunc(wanted, func(spec mps.Spec) bool { return spec.Dir == pool.Dir })
		if i >= 0 && reflect.DeepEqual(wanted[i], pool.Spec) {
			continue
		}
		stopped := f.stopIfEmpty(ctx, pool, bookings)
		if !stopped && i >= 0 && stuckOnBroken(pool, gpus) {
			f.stop(ctx, pool) // It has no server, so no client is lost.
		}
	}
	for _, spec := range wanted {
		if slices.ContainsFunc(f.pools, func(pool *mps.Pool) bool { return pool.Dir == spec.Dir }) {
			continue
		}
		spec.GPUs = slices.DeleteFunc(spec.GPUs, func(uuid string) bool { return f.poolOf(uuid) != nil })
		if len(spec.GPUs) == 0 {
			continue
		}
		for _, uuid := range spec.GPUs {
			f.makeExclusive(uuid)
		}
		f.pools = append(f.pools, mps.Start(ctx, spec, f.library.Install, f.Log))
	}
	for _, uuid := range f.pooled() {
		f.makeExclusive(uuid) // An adopted pool's GPUs come by here only.
	}
	if len(f.pools) == 0 && before > 0 {
		mps.Cleanup(f.poolsDir())
	}
}

// stuckOnBroken reports whether a pool can't start a server, and has a GPU that would explain that.
func stuckOnBroken(pool *mps.Pool, gpus []GPU) bool {
	state := pool.State()
	return state.Problem != nil && !state.Starting() && state.Server.PID == 0 &&
		slices.ContainsFunc(gpus, func(g GPU) bool { return g.Broken != nil && slices.Contains(pool.GPUs, g.UUID) })
}

func (f *Fleet) wantedPools(gpus []GPU) []mps.Spec {
	var specs []mps.Spec
	for _, g := range gpus {
		if !g.wanted {
			continue
		}
		dir := filepath.Join(f.poolsDir(), g.Pool)
		i := slices.IndexFunc(specs, func(spec mps.Spec) bool { return spec.Dir == dir })
		if i < 0 {
			version := f.saved.Seen.Driver
			i = len(specs)
			specs = append(specs, mps.Spec{Dir: dir, MultiUser: f.Config.UsesMultiUser(version), SharedShm: f.Config.UsesSharedShm(version)})
		}
		specs[i].GPUs = append(specs[i].GPUs, g.UUID)
	}
	return specs
}

func (f *Fleet) stopUnused(ctx context.Context, bookings Bookings) {
	for _, pool := range slices.Clone(f.pools) {
		f.stopIfEmpty(ctx, pool, bookings)
	}
	f.restoreModes()
}

func (f *Fleet) stopIfEmpty(ctx context.Context, pool *mps.Pool, bookings Bookings) bool {
	if bookings.InUse(pool.GPUs) {
		return false
	}
	// Close it first and ask again: a share may have been booked under the view before.
	closed := *f.View()
	closed.GPUs = slices.Clone(closed.GPUs)
	for i, g := range closed.GPUs {
		if g.MPS == pool && g.Closed == nil {
			closed.GPUs[i].Closed = errChanging
		}
	}
	f.view.Store(&closed)
	if bookings.InUse(pool.GPUs) {
		return false
	}
	f.stop(ctx, pool)
	return true
}

func (f *Fleet) stop(ctx context.Context, pool *mps.Pool) {
	pool.Stop(context.WithoutCancel(ctx))
	f.pools = slices.DeleteFunc(f.pools, func(other *mps.Pool) bool { return other == pool })
	for _, uuid := range pool.GPUs {
		delete(f.exclusive, uuid)
	}
}

func (f *Fleet) poolOf(uuid string) Pool {
	for _, pool := range f.pools {
		if slices.Contains(pool.GPUs, uuid) {
			return pool
		}
	}
	return nil
}

// pooled returns the GPUs that running pools have.
func (f *Fleet) pooled() []string {
	var uuids []string
	for _, pool := range f.pools {
		uuids = append(uuids, pool.GPUs...)
	}
	return uuids
}

// publish shows each GPU in the pool that has it, which until that pool is empty may not be the one that should.
func (f *Fleet) publish(gpus []GPU) {
	before, view := f.View(), f.newView()
	for _, g := range gpus {
		g.MPS, g.Exclusive = f.poolOf(g.UUID), f.exclusive[g.UUID]
		switch {
		case g.Unusable != "":
		case g.MPS != nil:
			g.Pool = g.MPS.Name()
		case g.Closed == nil:
			g.closeFor(problem.GPUNotReady.New("it joins the pool %q once that pool's shares have ended", g.Pool).
				WithRemedy("wait, or drain the node and undo the drain"))
		}
		was, _ := before.Find(g.UUID)
		if closedCause(g) != "" && closedCause(g) != closedCause(was) {
			f.Log.WithField("gpu", g.UUID).WithField("cause", closedCause(g)).Warn("a GPU takes no new shares")
		}
		for _, finding := range g.Findings {
			if finding.Of(problem.CDISpecStale) && !slices.ContainsFunc(was.Findings, func(p *problem.Problem) bool { return *p == *finding }) {
				f.Log.WithField("gpu", g.UUID).Warn(finding.Error())
			}
		}
		view.GPUs = append(view.GPUs, g)
	}
	f.view.Store(view)
}

func closedCause(g GPU) string {
	if refused := cmp.Or(g.Closed, g.Broken, g.NoCDI); refused != nil {
		return refused.Detail
	}
	return g.Unusable
}
