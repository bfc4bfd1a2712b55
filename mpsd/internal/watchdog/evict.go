package watchdog

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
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
				w.evict(ctx, newOwner(h, c), api.CauseDrain)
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
				w.background.Go(func() { w.evict(ctx, newOwner(h, c), c.Evicted) })
			}
		}
	}
}

// evict stops a container, unless that is under way.
func (w *Watchdog) evict(ctx context.Context, owner *Owner, cause api.Cause) {
	first := owner.Container.Process
	if was := w.setEvicting(first, true); was {
		return
	}
	defer w.setEvicting(first, false)
	w.Bookings.MarkEvicted(owner.Share.Holder, first, cause)
	if cause == api.CauseDrain {
		w.announce(owner, first.PID, cause, "mpshare: drain: ending this container, as the operator is draining its GPU")
		w.stopGracefully(ctx, owner)
		return
	}
	remedy := "ask for more memory, or run fewer or smaller CUDA processes"
	if cause == api.CauseClients {
		remedy = "run fewer CUDA processes"
	}
	w.announce(owner, first.PID, cause, fmt.Sprintf(
		"mpshare: %s: stopping this container, as it went over its share %d times within a minute; %s", cause, maxOffences, remedy))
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
				terminations.Go(func() { w.terminateClient(ctx, g, p) })
			}
		}
		terminations.Wait()
	}
	if ctx.Err() != nil { // The next mpsd goes on with it.
		return
	}
	_ = first.Signal(unix.SIGTERM) // Here and below: it may have exited by itself.
	grace, cancel := context.WithTimeout(ctx, drainGrace)
	defer cancel()
	first.Wait(grace)
	for _, p := range own {
		_ = p.Signal(unix.SIGKILL)
	}
	_ = first.Signal(unix.SIGKILL)
}

// stopAtOnce pauses a container first, so that it starts no client between the last terminate_client and the kill.
func (w *Watchdog) stopAtOnce(ctx context.Context, owner *Owner) {
	first := owner.Container.Process
	descendants := pause(first)
	w.refresh(ctx, owner)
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
	_ = first.Signal(unix.SIGKILL)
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

// refresh brings the figures of a container's GPUs up to date, if they can be measured.
func (w *Watchdog) refresh(ctx context.Context, owner *Owner) {
	ctx, cancel := context.WithTimeout(ctx, figuresTimeout)
	defer cancel()
	var gpus sync.WaitGroup
	for _, uuid := range owner.gpus {
		gpus.Go(func() { _, _ = w.measureNow(ctx, uuid) }) // The last figures are then the best that there are.
	}
	gpus.Wait()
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
