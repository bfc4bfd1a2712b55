package watchdog

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

const (
	// drainGrace is a container's time between SIGTERM and SIGKILL.
	drainGrace = 10 * time.Second
	// maxPausePasses bounds the chase of processes that fork as they are being paused.
	maxPausePasses = 5
)

// Evict stops these holders' containers for a forced drain, and returns when they have exited or ctx has ended.
func (w *Watchdog) Evict(ctx context.Context, holders []ledger.Holder) {
	var containers sync.WaitGroup
	for _, h := range holders {
		for _, c := range h.Running() {
			containers.Go(func() {
				w.evict(ctx, newOwner(h, c), api.CauseDrain, "")
				c.Process.Wait(ctx)
			})
		}
	}
	containers.Wait()
}

func (w *Watchdog) resumeEvictions(ctx context.Context) {
	for _, h := range w.Bookings.Holders() {
		for _, c := range h.Containers {
			if c.Evicted != "" && c.Process.Alive() {
				w.background.Go(func() { w.evict(ctx, newOwner(h, c), c.Evicted, "it went over its share before mpsd restarted") })
			}
		}
	}
}

// evict stops a container, unless that is under way. A drain needs no why.
func (w *Watchdog) evict(ctx context.Context, owner *Owner, cause api.Cause, why string) {
	first := owner.Container.Process
	if was := w.setEvicting(first, true); was {
		return
	}
	defer w.setEvicting(first, false)
	w.Bookings.MarkEvicted(owner.Share.Holder, first, cause)
	if cause == api.CauseDrain {
		const message = "mpshare: drain: ending this container, as the operator is draining its GPU"
		w.announce(owner, api.KillEvent{Cause: cause, PID: first.PID, Message: message})
		w.stopGracefully(ctx, owner)
		return
	}
	message := fmt.Sprintf("mpshare: %s: stopping this container, as %s", cause, why)
	w.announce(owner, api.KillEvent{Cause: cause, PID: first.PID, Message: message})
	w.stopAtOnce(ctx, owner)
}

func (w *Watchdog) setEvicting(container proc.ID, now bool) (was bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	was = w.evicting[container]
	if now {
		w.evicting[container] = true
	} else {
		delete(w.evicting, container)
	}
	return was
}

func (w *Watchdog) stopGracefully(ctx context.Context, owner *Owner) {
	first := owner.Container.Process
	w.refresh(ctx, owner)
	// Even SIGTERM ends most programs in the middle of a kernel. The first process is last, as the others end with it.
	var own []Process
	for _, isFirst := range []bool{false, true} {
		var terminations sync.WaitGroup
		for g, p := range w.processesOf(owner) {
			if (p.ID == first) == isFirst {
				own = append(own, p)
				terminations.Go(func() { w.stopWork(ctx, g, p) })
			}
		}
		terminations.Wait()
	}
	if ctx.Err() != nil { // The next mpsd goes on with it.
		return
	}
	_ = first.Signal(unix.SIGTERM) // Here and below: it may have exited by itself.
	_ = first.Signal(unix.SIGCONT)
	grace, cancel := context.WithTimeout(ctx, drainGrace)
	defer cancel()
	first.Wait(grace)
	for _, p := range own {
		_ = p.Signal(unix.SIGKILL)
	}
	_ = first.Kill(ctx)
}

// stopAtOnce pauses a container first, so that it starts no client between the last terminate_client and the kill.
func (w *Watchdog) stopAtOnce(ctx context.Context, owner *Owner) {
	first := owner.Container.Process
	descendants := pause(first)
	if !w.refresh(ctx, owner) { // It may have clients that we don't know of, whose queued work must finish first.
		wait.Sleep(ctx, queueTimeout)
	}
	w.killOnGPUs(ctx, owner, func(Process) bool { return true })
	if ctx.Err() != nil { // The next mpsd goes on with it.
		return
	}
	for _, id := range descendants {
		_ = id.Signal(unix.SIGKILL) // Here and below: it may have exited by itself.
	}
	if owner.Holder.Kind == api.KindProcess { // Its first process is `mpshare run`'s, which reports how the command ended.
		_ = first.Signal(unix.SIGCONT)
		bounded, cancel := context.WithTimeout(ctx, exitTimeout)
		defer cancel()
		first.Wait(bounded)
	}
	_ = first.Kill(ctx)
}

// pause sends SIGSTOP to a process and its descendants, each before its children, and returns the descendants.
func pause(first proc.ID) []proc.ID {
	if first.Signal(unix.SIGSTOP) != nil {
		return nil
	}
	paused := map[proc.ID]bool{}
	for range maxPausePasses {
		before := len(paused)
		for _, id := range first.Descendants() {
			if !paused[id] {
				paused[id] = true
				_ = id.Signal(unix.SIGSTOP) // It may have exited.
			}
		}
		if len(paused) == before {
			break
		}
	}
	return slices.Collect(maps.Keys(paused))
}

// refresh brings the figures of a container's GPUs up to date, and reports whether all could be measured.
func (w *Watchdog) refresh(ctx context.Context, owner *Owner) bool {
	ctx, cancel := context.WithTimeout(ctx, figuresTimeout)
	defer cancel()
	var gpus errgroup.Group
	for _, uuid := range owner.gpus {
		gpus.Go(func() error {
			_, err := w.measureNow(ctx, uuid)
			return err
		})
	}
	return gpus.Wait() == nil
}

// processesOf yields each of a container's processes that was last seen on a GPU, once, with a GPU on which it is a client if there is one.
func (w *Watchdog) processesOf(owner *Owner) iter.Seq2[fleet.GPU, Process] {
	return func(yield func(fleet.GPU, Process) bool) {
		seen, measurements := map[proc.ID]bool{}, w.lastMeasurements()
		for _, clients := range []bool{true, false} {
			for _, m := range measurements {
				for _, p := range slices.Concat(m.processes, m.exited) { // exited also has those that have only just begun.
					if p.Use.Client != clients || seen[p.ID] || p.Owner == nil || p.Owner.Container.Process != owner.Container.Process {
						continue
					}
					seen[p.ID] = true
					if !yield(m.gpu, p) {
						return
					}
				}
			}
		}
	}
}
