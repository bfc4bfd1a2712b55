// Package fleet owns the node's GPUs. It opens the driver, decides which GPUs
// are in which pool, sets and restores their compute modes, and lets go of them
// for a drain. Others see the result as a View, which they read without waiting.
package fleet

import (
	"context"
	"errors"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/mpsd/internal/cdispec"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/guardian"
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
	// Servers returns the own servers of the shares that are known, and whether all shares are.
	Servers() (servers []Server, complete bool)
	// UnlessBooked calls remove if no share has, or may have, this server. None is booked meanwhile.
	UnlessBooked(server string, remove func())
}

// Fleet is the node's GPUs.
type Fleet struct {
	Options
	view         atomic.Pointer[View]
	reconciledAt atomic.Int64
	trigger      wait.Trigger

	// load is gpu.Load, but for tests.
	load func(driver.Install) (*gpu.Library, error)

	// mu guards saved, and orders the views. It is never held across a call to NVML or MPS.
	mu    sync.Mutex
	saved record
	// xidAt has when each card last reported an error.
	xidAt sync.Map

	// The rest belong to Run.
	library *gpu.Library
	// found are an earlier mpsd's daemons, until the driver is there to adopt them with.
	found, foundServers []mps.Found
	pools               []*mps.Pool
	servers             map[string]*ownPool
	// isolated has the GPUs on which a container wants a server of its own.
	isolated map[string]bool
	monitor  Monitor
	// restored means that the pools in the record have been started again where they are needed.
	restored bool
	modes    map[string]modeState
	// measurableSince is when the driver last began to answer.
	measurableSince time.Time
}

// New reads what an earlier mpsd left.
func New(ctx context.Context, options Options) (*Fleet, error) {
	f := &Fleet{Options: options, load: gpu.Load, trigger: wait.NewTrigger(), modes: map[string]modeState{}, servers: map[string]*ownPool{}}
	var err error
	f.saved.Node, err = f.Ledger.Node()
	if errors.Is(err, ledger.ErrNewer) {
		return nil, err
	} else if err != nil {
		f.Log.WithError(err).Warn("the record of drains and compute modes is lost")
	}
	if f.found, err = mps.Find(ctx, f.poolsDir()); err != nil {
		return nil, err
	}
	if f.foundServers, err = mps.Find(ctx, f.serversDir()); err != nil {
		return nil, err
	}
	f.reconciledAt.Store(time.Now().UnixNano())
	starting := refusal.New(refusal.NotReady, "mpsd is starting")
	f.store(View{Starting: true, Problem: starting})
	return f, nil
}

// Inherited reports whether an earlier mpsd's daemons were running when this one started. Call it before Run.
func (f *Fleet) Inherited() bool { return len(f.found)+len(f.foundServers) > 0 }

// View returns the latest view.
func (f *Fleet) View() *View { return f.view.Load() }

// SinceReconcile is how long ago a reconcile ended.
func (f *Fleet) SinceReconcile() time.Duration {
	return time.Since(time.Unix(0, f.reconciledAt.Load()))
}

// Recheck asks for a reconcile soon, as when a pool may have become empty.
func (f *Fleet) Recheck() { f.trigger.Fire() }

func (f *Fleet) poolsDir() string { return filepath.Join(f.StateDir, "pools") }

// Run keeps the pools as they should be, until ctx ends or with ErrNewProcess. The daemons run on.
func (f *Fleet) Run(ctx context.Context, bookings Bookings, monitor Monitor) error {
	defer func() {
		for _, pool := range f.View().Pools {
			pool.Detach()
		}
		for _, own := range f.servers {
			own.Detach()
		}
	}()
	for {
		err := f.reconcile(ctx, bookings, monitor)
		f.reconciledAt.Store(time.Now().UnixNano())
		if err != nil || !f.trigger.Wait(ctx, pollInterval) {
			return err
		}
	}
}

func (f *Fleet) reconcile(ctx context.Context, bookings Bookings, monitor Monitor) error {
	f.monitor = monitor
	holdsNothing := func() bool {
		return len(f.pools)+len(f.found)+len(f.servers)+len(f.foundServers)+len(f.record().Modes) == 0
	}
	if f.library == nil && f.record().wholeDrained() && holdsNothing() {
		if f.View().Starting { // The last mpsd may have been stopped before its guardian had gone.
			guardian.KillAll(ctx, f.StateDir, f.Log)
		}
		mps.RemoveCgroups()
		f.publishWithoutDriver(nil)
		return nil
	}
	// While clients run on the old driver, the old library is the one that can watch them.
	if f.library != nil && f.library.FileChanged() && !bookings.InUse(f.pooled()) {
		f.publishWithoutDriver(errors.New("the driver is being replaced"))
		f.stopUnused(ctx, bookings)
		if len(f.pools) == 0 && !f.library.Hung() {
			return f.releaseDriver()
		}
	}
	survey, err := f.survey(ctx)
	if err != nil {
		f.publishWithoutDriver(err)
		if f.loadedAnotherDriver() && !bookings.InUse(f.pooled()) && !f.library.Hung() {
			f.stopUnused(ctx, bookings)
			return f.releaseDriver()
		}
		if f.record().wholeDrained() {
			f.stopUnused(ctx, bookings)
			// A process can't replace itself while one of its threads is stuck in the driver.
			if f.library != nil && len(f.pools) == 0 && !f.library.Hung() {
				// A driver that doesn't answer is reloaded next, which resets the modes.
				_ = f.updateRecord(func(r *record) { r.Modes = nil }) // releaseDriver reports a failure.
				return f.releaseDriver()
			}
		}
		return nil
	}
	gpus := f.assess(ctx, survey, bookings)
	servers := f.stopFreedServers(ctx, bookings)
	f.reconcilePools(ctx, gpus, bookings)
	f.startServers(ctx, servers)
	f.restoreModes()
	f.publish(gpus, monitor)
	mps.SweepShm(f.poolsDir(), bookings.Oldest)
	if f.record().wholeDrained() && holdsNothing() && !f.library.Hung() {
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
	if err := errors.Join(f.CDI.RemoveOwn(), f.updateRecord(func(r *record) { r.Pools = nil })); err != nil {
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
			f.pools = append(f.pools, found.Adopt(ctx, f.host("")))
		}
		for _, found := range f.foundServers {
			f.servers[found.Name()] = &ownPool{Pool: found.Adopt(ctx, f.host(found.Name())), inherited: true}
		}
		f.found, f.foundServers = nil, nil
	}
	survey, err := f.library.Survey(f.record().Seen)
	if err == nil {
		f.recordNode(survey.Node)
		f.recordXids()
	}
	return survey, err
}
