package fleet

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
)

// assess says of each GPU whether it can be used. Its Pool is then the one that it should be in.
func (f *Fleet) assess(ctx context.Context, survey gpu.Survey, bookings Bookings) []GPU {
	nodeWide, record := f.nodeProblem(ctx), f.record()
	var gpus []GPU
	var pooled []node.GPU
	for _, laid := range placement.Layout(survey.Node, f.Config) {
		g := GPU{GPU: laid, Draining: record.drained(laid.GPU)}
		var lost *problem.Problem
		if err := survey.Lost[g.UUID]; err != nil {
			lost = problem.GPULost.New("it does not answer (%v)", err)
			if errors.Is(err, gpu.ErrHung) {
				lost = problem.DriverHung.New("it does not answer (%v)", err)
			}
			g.Broken = refusal.From(lost)
		}
		switch xid, failed := record.criticalXid(laid.GPU); {
		case g.Unusable != "":
		case g.Draining:
			g.Closed = record.drainRefusal()
		case lost != nil:
			g.closeFor(lost)
		case failed:
			g.closeFor(problem.GPUXid.New("it reported the critical error Xid %d", xid))
		case nodeWide != nil:
			g.closeFor(nodeWide)
		case f.poolOf(g.UUID) == nil:
			g.closeFor(f.checkIdle(g.UUID))
		}
		g.wanted = g.Unusable == "" && g.Broken == nil && (g.Closed == nil || bookings.Booked(g.UUID))
		if g.wanted || g.Broken == nil && f.poolOf(g.UUID) != nil {
			pooled = append(pooled, laid.GPU)
		}
		gpus = append(gpus, g)
	}
	names := f.CDI.Names(f.library, pooled)
	for i := range gpus {
		gpus[i].setCDIName(names[gpus[i].UUID])
	}
	return gpus
}

// nodeProblem says why no GPU takes new shares, or is nil.
func (f *Fleet) nodeProblem(ctx context.Context) *problem.Problem {
	if f.library.VersionChanged() {
		return problem.GPUNotReady.New("the driver's files have changed under running shares").
			WithRemedy("run `mpshare drain`, load the new driver, then `mpshare drain --undo`")
	}
	if f.Config.GPUs.IsSet() {
		return nil
	}
	if evidence, found := driver.DevicePlugin(ctx); found {
		return problem.DevicePluginClash.New("NVIDIA's device plugin is registered on this node (%s)", evidence)
	}
	return nil
}

// checkIdle says why a GPU that is in no pool can't join one: the exclusive mode would break its present users.
func (f *Fleet) checkIdle(uuid string) *problem.Problem {
	processes, err := f.library.Processes(uuid)
	if err != nil {
		return problem.GPUUnmeasured.New("its processes can't be listed (%v)", err)
	}
	for _, process := range processes {
		if process.Compute || process.Client {
			who := fmt.Sprint("pid ", process.PID)
			if info, err := proc.Lookup(process.PID); err == nil {
				who += fmt.Sprintf(", %q", info.Name)
			}
			return problem.GPUInUse.New("other CUDA processes are using it (%s)", who)
		}
	}
	return nil
}

func (f *Fleet) recordNode(seen node.Node) {
	if reflect.DeepEqual(seen, f.record().Seen) {
		return
	}
	_ = f.updateRecord(func(r *record) { r.Seen = seen }) // checkState reports a failure.
	f.Log.WithField("driver", seen.Driver).WithField("gpus", len(seen.GPUs)).Info("found GPUs")
	for _, entry := range f.Config.GPUs.Unmatched(seen) {
		f.Log.WithField("entry", entry).Warn("an entry of `gpus` in the config matches no GPU")
	}
}
