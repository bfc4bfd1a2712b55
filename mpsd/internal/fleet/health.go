package fleet

import (
	"cmp"
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/mps"
)

// StaleAfter is how long a GPU may go unmeasured before it takes no new shares.
const StaleAfter = 5 * time.Second

// Monitor measures the GPUs. A watchdog.Watchdog is one.
type Monitor interface {
	// Measured says when a GPU's processes were last listed, and why the latest attempt failed, if it did.
	Measured(uuid string) (time.Time, error)
	// ServerOf names the own server of a process's share. It is empty for any other process.
	ServerOf(uuid string, pid int) string
}

// checkMeasured says why nothing is being enforced on a GPU, or is nil.
func (f *Fleet) checkMeasured(uuid string, monitor Monitor) *problem.Problem {
	at, err := monitor.Measured(uuid)
	switch {
	case time.Since(at) <= StaleAfter || time.Since(f.measurableSince) <= StaleAfter:
		return nil
	case err != nil:
		return problem.GPUUnmeasured.New("its processes can't be listed (%v)", err)
	}
	return problem.GPUUnmeasured.New("it has not been measured for %s", StaleAfter)
}

// checkState says why a new share could not be recorded, or is nil. It also writes the node's record again, in case it has been removed.
func (f *Fleet) checkState() *problem.Problem {
	if err := cmp.Or(f.Ledger.CheckWritable(), f.updateRecord(func(*record) {})); err != nil {
		return problem.StateUnwritable.New("the ledger can't be written, so no new share is booked: %v", err)
	}
	return nil
}

// Shm is the /dev/shm that all shares have in common. Its size is 0 where each has its own.
type Shm struct{ UsedBytes, SizeBytes uint64 }

// finding returns a warning while it is nearly full, and a failure once a new MPS client would find no room.
func (s Shm) finding(dir string) *problem.Problem {
	const clientNeeds = 1 << 20
	if s.SizeBytes == 0 || s.UsedBytes < s.SizeBytes/10*9 {
		return nil
	}
	if s.SizeBytes-s.UsedBytes < clientNeeds {
		return problem.SharedShmFull.New("the shared /dev/shm, %s on the node, is full", dir)
	}
	nearly := problem.SharedShmFull.New("the shared /dev/shm, %s on the node, is over 90%% full", dir)
	nearly.Severity = problem.Warning
	return nearly
}

// checkNode adds to a view the problems that are not the driver's, and returns the first that stops new shares.
func (f *Fleet) checkNode(view *View) (failure *problem.Problem) {
	view.Shm.UsedBytes, view.Shm.SizeBytes = mps.ShmUsage(f.poolsDir())
	for _, finding := range []*problem.Problem{f.checkState(), view.Shm.finding(mps.ShmDir(f.poolsDir()))} {
		if finding == nil {
			continue
		}
		view.Findings = append(view.Findings, finding)
		if finding.Severity == problem.Failure {
			failure = cmp.Or(failure, finding)
		}
	}
	return failure
}

// hasClients counts a GPU whose processes can't be listed as having some.
func hasClients(library *gpu.Library, uuids []string, isOurs func(uuid string, pid int) bool) bool {
	return slices.ContainsFunc(uuids, func(uuid string) bool {
		processes, err := library.Processes(uuid)
		return err != nil || slices.ContainsFunc(processes, func(p gpu.Process) bool { return p.Client && isOurs(uuid, p.PID) })
	})
}
