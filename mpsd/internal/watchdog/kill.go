package watchdog

import (
	"context"
	"fmt"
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
	drainGrace = 10 * time.Second
	keptKills  = 50
)

// kill tells a process's container why, stops its work on the GPU, and kills it. It reports whether the process is gone.
func (w *Watchdog) kill(ctx context.Context, g fleet.GPU, p Process, cause api.Cause, why string) bool {
	_, err, _ := w.kills.Do(fmt.Sprint(p.ID), func() (any, error) {
		if !p.Alive() {
			return nil, nil //nolint:nilnil // There is never a value.
		}
		// Told first: once a container's first process is gone, so is its log.
		w.announce(p.Owner, p.PID, cause, fmt.Sprintf("mpshare: %s: ended process %q (pid %d on the node): %s", cause, p.Name, p.PID, why))
		if cause != api.CauseFault {
			w.terminateClient(ctx, g, p)
		}
		_ = p.Signal(unix.SIGKILL) // It may have exited by itself.
		ctx, cancel := context.WithTimeout(ctx, exitTimeout)
		defer cancel()
		p.Wait(ctx)
		return nil, ctx.Err()
	})
	return err == nil
}

// terminateClient keeps a kill in the middle of a kernel from harming the neighbours.
func (w *Watchdog) terminateClient(ctx context.Context, g fleet.GPU, p Process) {
	if p.Use.Client && g.MPS != nil && p.Alive() {
		if err := g.MPS.Terminate(ctx, p.PID); err != nil {
			w.Log.WithField("pid", p.PID).WithError(err).Warn("MPS did not stop a client's work before it was killed")
		}
	}
}

// announce tells the container's log, mpsd's log, the status and the metrics of a kill.
func (w *Watchdog) announce(owner *Owner, pid int, cause api.Cause, message string) {
	event := api.KillEvent{At: time.Now(), Cause: cause, PID: pid, Message: message}
	log := w.Log.WithFields(logrus.Fields{"cause": cause, "pid": pid})
	if owner != nil {
		event.Holder, event.Container = owner.Holder, owner.Container.Name
		log = shares.LogFor(log, owner.Holder).WithField("container", owner.Container.Name)
	}
	repeated := w.record(event, owner)
	if repeated {
		return
	}
	if owner != nil {
		owner.Container.Process.WriteStderr(message)
	}
	log.Warn(message)
	w.OnKill(cause)
}

// record adds a kill to the report, unless it is there already: a process that a kill doesn't end at once is picked again.
func (w *Watchdog) record(event api.KillEvent, owner *Owner) (repeated bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	kills := w.report.Kills
	if slices.ContainsFunc(kills, func(e api.KillEvent) bool { return e.PID == event.PID && time.Since(e.At) < time.Minute }) {
		return true
	}
	w.report.Kills = append(kills[max(len(kills)-keptKills+1, 0):], event)
	if event.Cause == api.CauseOverrun {
		w.report.Overruns[owner.Share]++
	}
	return false
}

// Evict stops these holders' containers for a forced drain, and returns when they have exited or ctx has ended.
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
	w.announce(owner, first.PID, api.CauseDrain, "mpshare: drain: ending this container, as the operator is draining its GPU")
	// Even SIGTERM ends most programs in the middle of a kernel.
	m := w.measure(w.Hardware.View())
	var own []Process
	for _, g := range m.view.GPUs {
		for _, p := range m.Usage[g.UUID] {
			if p.Owner != nil && p.Owner.Container.Process == first {
				own = append(own, p)
				w.terminateClient(ctx, g, p)
			}
		}
	}
	_ = first.Signal(unix.SIGTERM) // Here and below: it may have exited by itself.
	grace, cancel := context.WithTimeout(ctx, drainGrace)
	defer cancel()
	first.Wait(grace)
	for _, p := range own {
		_ = p.Signal(unix.SIGKILL)
	}
	_ = first.Signal(unix.SIGKILL)
	first.Wait(ctx)
}
