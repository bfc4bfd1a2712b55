// Package fleet owns the node's GPUs. It opens the driver, decides which GPUs
// are in which pool, sets and restores their compute modes, and lets go of them
// for a drain. Others see the result as a View, which they read without waiting.
package fleet

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/mpsd/internal/cdispec"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/mps"
)

// pollInterval is how soon a change in the driver or the GPUs is seen.
const pollInterval = 2 * time.Second

// ErrNewProcess means that the driver must be let go of or changed, which only a new process can do.
var ErrNewProcess = errors.New("mpsd must start again to let go of the driver")

// Options are what a Fleet works with.
type Options struct {
	Config   config.Config
	StateDir string
	Ledger   ledger.Ledger
	CDI      Specs
	Log      logrus.FieldLogger
}

// Specs names GPUs for runtimes. A cdispec.Dir is one.
type Specs interface {
	Names(library *gpu.Library, gpus []node.GPU) map[string]cdispec.Name
	RemoveOwn() error
}

// Bookings is what the fleet must know of shares.
type Bookings interface {
	// Booked reports whether a share is known to be booked on a GPU.
	Booked(uuid string) bool
	// InUse reports whether one is, or may be, booked on any of these GPUs.
	InUse(uuids []string) bool
	// Oldest says when the oldest holder began, and whether there is one.
	Oldest() (time.Time, bool)
}

// Fleet is the node's GPUs.
type Fleet struct {
	Options
	view         atomic.Pointer[View]
	reconciledAt atomic.Int64
	trigger      wait.Trigger

	// load is gpu.Load, but for tests.
	load func(driver.Install) (*gpu.Library, error)

	// mu guards the rest. A reconcile holds it throughout, so admission never takes it.
	mu      sync.Mutex
	saved   ledger.Node
	library *gpu.Library
	// found are an earlier mpsd's daemons, until the driver is there to adopt them with.
	found []mps.Found
	pools []*mps.Pool
	// exclusive says, for each GPU in a pool, whether it took the exclusive mode.
	exclusive map[string]bool
	// xidAt has when each card last reported an error.
	xidAt sync.Map
}

// New reads what an earlier mpsd left.
func New(ctx context.Context, options Options) (*Fleet, error) {
	f := &Fleet{Options: options, load: gpu.Load, trigger: wait.NewTrigger(), exclusive: map[string]bool{}}
	var err error
	if f.saved, err = f.Ledger.Node(); errors.Is(err, ledger.ErrNewer) {
		return nil, err
	} else if err != nil {
		f.Log.WithError(err).Warn("the record of drains and compute modes is lost")
	}
	if f.found, err = mps.Find(ctx, f.poolsDir()); err != nil {
		return nil, err
	}
	f.reconciledAt.Store(time.Now().UnixNano())
	starting := refusal.New(refusal.NotReady, "mpsd is starting")
	f.view.Store(&View{Starting: true, Drained: f.wholeDrained(), DrainedFor: f.saved.DrainedFor, Problem: starting})
	return f, nil
}

// Inherited reports whether an earlier mpsd's daemons were running when this one started. Call it before Run.
func (f *Fleet) Inherited() bool { return len(f.found) > 0 }

// View returns the latest view.
func (f *Fleet) View() *View { return f.view.Load() }

// SinceReconcile is how long ago a reconcile ended. It grows while the driver hangs.
func (f *Fleet) SinceReconcile() time.Duration {
	return time.Since(time.Unix(0, f.reconciledAt.Load()))
}

// Recheck asks for a reconcile soon, as when a pool may have become empty.
func (f *Fleet) Recheck() { f.trigger.Fire() }

func (f *Fleet) poolsDir() string { return filepath.Join(f.StateDir, "pools") }

// Run keeps the pools as they should be, until ctx ends or with ErrNewProcess. The daemons run on.
func (f *Fleet) Run(ctx context.Context, bookings Bookings) error {
	defer func() {
		for _, pool := range f.View().Pools {
			pool.Detach()
		}
	}()
	for {
		f.mu.Lock()
		err := f.reconcileLocked(ctx, bookings)
		f.mu.Unlock()
		f.reconciledAt.Store(time.Now().UnixNano())
		if err != nil || !f.trigger.Wait(ctx, pollInterval) {
			return err
		}
	}
}

func (f *Fleet) reconcileLocked(ctx context.Context, bookings Bookings) error {
	holdsNothing := func() bool { return len(f.pools) == 0 && len(f.found) == 0 && len(f.saved.Modes) == 0 }
	if f.library == nil && f.wholeDrained() && holdsNothing() {
		f.publishWithoutDriver(nil)
		return nil
	}
	// While clients run on the old driver, the old library is the one that can watch them.
	if f.library != nil && f.library.FileChanged() && !bookings.InUse(f.pooled()) {
		f.publishWithoutDriver(errors.New("the driver is being replaced"))
		f.stopUnused(ctx, bookings)
		if len(f.pools) == 0 {
			return f.releaseDriver()
		}
	}
	survey, err := f.survey(ctx)
	if err != nil {
		f.publishWithoutDriver(err)
		if f.loadedAnotherDriver() && !bookings.InUse(f.pooled()) {
			f.stopUnused(ctx, bookings)
			return f.releaseDriver()
		}
		if f.wholeDrained() {
			f.stopUnused(ctx, bookings)
			if f.library != nil && len(f.pools) == 0 {
				// A driver that doesn't answer is reloaded next, which resets the modes.
				clear(f.saved.Modes)
				return f.releaseDriver()
			}
		}
		return nil
	}
	gpus := f.assess(ctx, survey, bookings)
	f.reconcilePools(ctx, gpus, bookings)
	f.restoreModes()
	f.publish(gpus)
	mps.SweepShm(f.poolsDir(), bookings.Oldest)
	if f.wholeDrained() && holdsNothing() {
		return f.releaseDriver()
	}
	return nil
}

// loadedAnotherDriver reports whether the kernel module that has since been loaded belongs to other libraries than those in use.
func (f *Fleet) loadedAnotherDriver() bool {
	install, err := driver.Find(f.Config.DriverRoot)
	return f.library != nil && err == nil && install != f.library.Install
}

func (f *Fleet) releaseDriver() error {
	mps.Cleanup(f.poolsDir())
	if err := errors.Join(f.CDI.RemoveOwn(), f.Ledger.SaveNode(f.saved)); err != nil {
		f.Log.WithError(err).Warn("can't clean up before letting go of the driver")
	}
	return ErrNewProcess
}

// survey opens the driver if need be, and lists its GPUs.
func (f *Fleet) survey(ctx context.Context) (gpu.Survey, error) {
	if f.library == nil {
		install, err := driver.Find(f.Config.DriverRoot)
		if err != nil {
			return gpu.Survey{}, err
		}
		if f.library, err = f.load(install); err != nil {
			return gpu.Survey{}, err
		}
		for _, found := range f.found {
			f.Log.WithField("pool", found.Name()).Info("adopting a running MPS daemon")
			f.pools = append(f.pools, found.Adopt(ctx, install, f.Log))
		}
		f.found = nil
	}
	survey, err := f.library.Survey(f.saved.Seen)
	if err == nil {
		f.recordNode(survey.Node)
		f.recordXids()
	}
	return survey, err
}

// publishWithoutDriver shows the GPUs as they were last seen. cause is nil for a drain.
func (f *Fleet) publishWithoutDriver(cause error) {
	view := f.newView()
	view.Problem = f.drainRefusal()
	if cause != nil {
		view.Problem, view.Fault = refusal.From(cause), problem.From(cause, problem.DriverError)
	}
	if before := f.View().Problem; before == nil || *before != *view.Problem {
		f.Log.WithField("reason", view.Problem.Reason).Warn(view.Problem.Detail)
	}
	for _, laid := range placement.Layout(f.saved.Seen, f.Config) {
		laid.Closed = view.Problem
		view.GPUs = append(view.GPUs, GPU{GPU: laid, MPS: f.poolOf(laid.UUID), Draining: f.drained(laid.GPU), Broken: view.Problem})
	}
	f.view.Store(view)
}

func (f *Fleet) newView() *View {
	return &View{
		Drained: f.wholeDrained(), DrainedFor: f.saved.DrainedFor, Driver: f.saved.Seen.Driver,
		Library: f.library, Pools: slices.Clone(f.pools),
	}
}
