package fleet

import (
	"context"
	"path/filepath"
	"reflect"
	"slices"

	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/mps"
)

var errChanging = refusal.New(refusal.NotReady, "its pool is being started again with other GPUs")

// reconcilePools makes the running pools what they should be. A pool changes only while it is empty.
func (f *Fleet) reconcilePools(ctx context.Context, gpus []GPU, bookings Bookings) {
	f.restorePools(ctx, gpus, bookings)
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
		if f.hasPool(spec.Dir) {
			continue
		}
		spec.GPUs = slices.DeleteFunc(spec.GPUs, func(uuid string) bool { return f.poolOf(uuid) != nil })
		if len(spec.GPUs) == 0 {
			continue
		}
		f.start(ctx, spec)
	}
	for _, uuid := range f.pooled() {
		f.reconcileMode(uuid)
	}
	if len(f.pools) == 0 && before > 0 {
		mps.Cleanup(f.poolsDir())
	}
}

func (f *Fleet) start(ctx context.Context, spec mps.Spec) {
	for _, uuid := range spec.GPUs {
		f.reconcileMode(uuid)
	}
	f.pools = append(f.pools, mps.Start(ctx, spec, f.host("")))
	f.recordPools()
}

// host is for the share's own server of this name, or with no name for a shared pool.
func (f *Fleet) host(server string) mps.Host {
	library, monitor := f.library, f.monitor
	return mps.Host{Install: library.Install, Log: f.Log, HasClients: func(uuids []string) bool {
		return hasClients(library, uuids, func(uuid string, pid int) bool { return monitor.ServerOf(uuid, pid) == server })
	}}
}

// restorePools starts, as they were, the pools that died while no mpsd ran. Their containers have those pipe
// directories mounted, whatever the config says now.
func (f *Fleet) restorePools(ctx context.Context, gpus []GPU, bookings Bookings) {
	if f.restored {
		return
	}
	for _, saved := range f.record().Pools {
		uuids := slices.DeleteFunc(slices.Clone(saved.GPUs), func(uuid string) bool {
			return f.poolOf(uuid) != nil || !slices.ContainsFunc(gpus, func(g GPU) bool { return g.UUID == uuid && g.Broken == nil })
		})
		dir := filepath.Join(f.poolsDir(), filepath.Base(saved.Name))
		if len(uuids) > 0 && bookings.InUse(uuids) && !f.hasPool(dir) {
			f.start(ctx, mps.Spec{Dir: dir, GPUs: uuids, MultiUser: saved.MultiUser, SharedShm: saved.SharedShm})
		}
	}
	f.restored = true
	f.recordPools()
}

func (f *Fleet) hasPool(dir string) bool {
	return slices.ContainsFunc(f.pools, func(pool *mps.Pool) bool { return pool.Dir == dir })
}

func (f *Fleet) recordPools() {
	if !f.restored {
		return
	}
	var pools []ledger.Pool
	for _, pool := range f.pools {
		pools = append(pools, ledger.Pool{Name: pool.Name(), GPUs: pool.GPUs, MultiUser: pool.MultiUser, SharedShm: pool.SharedShm})
	}
	_ = f.updateRecord(func(r *record) { r.Pools = pools }) // checkState reports a failure.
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
			version := f.record().Seen.Driver
			i = len(specs)
			specs = append(specs, mps.Spec{Dir: dir, MultiUser: f.Config.UsesMultiUser(version), SharedShm: f.Config.UsesSharedShm(version)})
		}
		specs[i].GPUs = append(specs[i].GPUs, g.UUID)
	}
	return specs
}

func (f *Fleet) stopUnused(ctx context.Context, bookings Bookings) {
	f.stopFreedServers(ctx, bookings)
	for _, pool := range slices.Clone(f.pools) {
		f.stopIfEmpty(ctx, pool, bookings)
	}
	f.restoreModes()
}

func (f *Fleet) stopIfEmpty(ctx context.Context, pool *mps.Pool, bookings Bookings) bool {
	if bookings.InUse(pool.GPUs) || f.hasServerOn(pool.GPUs...) {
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
	f.store(closed)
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
		delete(f.modes, uuid)
	}
	f.recordPools()
}

func (f *Fleet) poolOf(uuid string) Pool {
	for _, pool := range f.pools {
		if slices.Contains(pool.GPUs, uuid) {
			return pool
		}
	}
	return nil
}

func (f *Fleet) pooled() []string { return (&View{Pools: f.pools}).Pooled() }
