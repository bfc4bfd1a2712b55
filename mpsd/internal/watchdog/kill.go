package watchdog

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/shares"
)

const (
	// exitTimeout is how long a killed process is waited for. One that is stuck in the driver is tried again.
	exitTimeout = 2 * time.Second
	// drainGrace is a container's time between SIGTERM and SIGKILL.
	drainGrace  = 10 * time.Second
	keptEndings = 50
)

// end tells a process's container why, stops its work on the GPU, and kills it. It reports whether the process is gone.
func (w *Watchdog) end(ctx context.Context, g fleet.GPU, p Process, cause api.Cause, why string) bool {
	if !p.Alive() {
		return true
	}
	// Told first: once a container's first process is gone, so is its log.
	w.record(p.Owner, p.PID, cause, fmt.Sprintf("mpshare: %s: ended process %q (pid %d on the node): %s", cause, p.Name, p.PID, why))
	if cause != api.CauseFault {
		w.leaveGPU(ctx, g, p)
	}
	_ = p.Signal(unix.SIGKILL) // It may have ended by itself.
	ctx, cancel := context.WithTimeout(ctx, exitTimeout)
	defer cancel()
	return p.Wait(ctx)
}

// leaveGPU keeps a kill in the middle of a kernel from harming the neighbours.
func (w *Watchdog) leaveGPU(ctx context.Context, g fleet.GPU, p Process) {
	if p.Use.Client && g.MPS != nil && p.Alive() {
		if err := g.MPS.Terminate(ctx, p.PID); err != nil {
			w.Log.WithField("pid", p.PID).WithError(err).Warn("MPS did not stop a client's work before it was killed")
		}
	}
}

func (w *Watchdog) record(owner *Owner, pid int, cause api.Cause, message string) {
	ending := api.KillEvent{At: time.Now(), Cause: cause, PID: pid, Message: message}
	log := w.Log.WithFields(logrus.Fields{"cause": cause, "pid": pid})
	if owner != nil {
		ending.Holder, ending.Container = owner.Holder, owner.Container.Name
		log = shares.LogFor(log, owner.Holder).WithField("container", owner.Container.Name)
	}
	w.mu.Lock()
	// A process that a kill doesn't end at once comes by again.
	again := slices.ContainsFunc(w.report.Ended, func(e api.KillEvent) bool { return e.PID == pid && time.Since(e.At) < time.Minute })
	if !again {
		w.report.Ended = append(slices.Clone(w.report.Ended[max(len(w.report.Ended)-keptEndings+1, 0):]), ending)
		if cause == api.CauseOverrun {
			counts := map[ShareID]int{}
			maps.Copy(counts, w.report.Overruns)
			counts[owner.Share]++
			w.report.Overruns = counts
		}
	}
	w.mu.Unlock()
	if again {
		return
	}
	if owner != nil {
		owner.Container.Process.WriteStderr(message)
	}
	log.Warn(message)
	w.OnEnding(cause)
}

// Evict ends these holders' containers for a forced drain, and returns when they have ended or ctx has.
func (w *Watchdog) Evict(ctx context.Context, holders []ledger.Holder) {
	var containers sync.WaitGroup
	for _, h := range holders {
		for _, c := range h.Running() {
			containers.Go(func() { w.evict(ctx, &Owner{ShareID{h.Key(), c.Share}, h.Holder, c}) })
		}
	}
	containers.Wait()
}

func (w *Watchdog) evict(ctx context.Context, owner *Owner) {
	first := owner.Container.Process
	w.record(owner, first.PID, api.CauseDrain, "mpshare: drain: ending this container, as the operator is draining its GPU")
	// Even SIGTERM ends most programs in the middle of a kernel.
	view := w.Fleet.View()
	usage, _ := w.measure(view, nil)
	var own []Process
	for _, g := range view.GPUs {
		for _, p := range usage[g.UUID] {
			if p.Owner != nil && p.Owner.Container.Process == first {
				own = append(own, p)
				w.leaveGPU(ctx, g, p)
			}
		}
	}
	_ = first.Signal(unix.SIGTERM) // Here and below: it may have ended by itself.
	grace, cancel := context.WithTimeout(ctx, drainGrace)
	defer cancel()
	first.Wait(grace)
	for _, p := range own {
		_ = p.Signal(unix.SIGKILL)
	}
	_ = first.Signal(unix.SIGKILL)
	first.Wait(ctx)
}
