package mps

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	// maxFailures is how many exchanges in a row may fail before the daemon counts as unresponsive.
	maxFailures = 3
	// A daemon that lasted this long is replaced without delay.
	stableAfter = 10 * time.Second
	minBackoff  = 100 * time.Millisecond
	maxBackoff  = 10 * time.Second
)

func (p *Pool) supervise(ctx context.Context) {
	defer close(p.done)
	var backoff time.Duration
	for wait.Sleep(ctx, backoff) {
		began := time.Now()
		err := p.runDaemon(ctx)
		if ctx.Err() != nil {
			return
		}
		failed := p.State().Daemon
		p.update(func(s *State) {
			*s = State{Problem: err, MultiUser: s.MultiUser, Restarts: s.Restarts, Faults: s.Faults}
			if failed.PID != 0 {
				s.Restarts++
			}
		})
		p.killAll(context.WithoutCancel(ctx), failed)
		backoff = nextBackoff(backoff)
		if time.Since(began) > stableAfter {
			backoff = 0
		}
	}
}

func nextBackoff(backoff time.Duration) time.Duration {
	return min(max(2*backoff, minBackoff), maxBackoff)
}

// adoptOrLaunch adopts the pool's daemon, or starts one. No failure of mpsd's own gives up a daemon that runs.
func (p *Pool) adoptOrLaunch(ctx context.Context) (control, proc.ID, error) {
	for daemon := p.State().Daemon; daemon.Alive(); {
		ctl, err := p.control()
		if err == nil {
			err = p.setUp(ctx, ctl) // The mpsd that started it may have died first.
		}
		if err == nil {
			return ctl, daemon, nil
		}
		p.update(func(s *State) { s.Problem = err })
		if !wait.Sleep(ctx, retryInterval) {
			return ctl, daemon, ctx.Err()
		}
	}
	if dead := p.State().Daemon; dead.PID != 0 {
		return control{}, dead, errDaemonExited
	}
	ctl, err := p.control()
	if err != nil {
		return ctl, proc.ID{}, err
	}
	daemon, multiUser, err := p.launch(ctx, ctl)
	if err == nil {
		p.update(func(s *State) { s.Daemon, s.MultiUser = daemon, multiUser })
	}
	return ctl, daemon, err
}

// runDaemon supervises one daemon. It returns why that daemon must be replaced.
func (p *Pool) runDaemon(ctx context.Context) error {
	ctl, daemon, err := p.adoptOrLaunch(ctx)
	if err != nil {
		return err
	}

	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	go func() {
		daemon.Wait(ctx)
		end(fmt.Errorf("%w, and is being replaced", errDaemonExited))
	}()
	supervisor := serverSupervisor{pool: p, base: ctl, ctl: ctl.withPipeDir(p.privateDir())}
	for failures := 0; ; {
		capLog(p.LogPath())
		next, err := supervisor.poll(ctx)
		switch {
		case err == nil:
			failures = 0
		case ctx.Err() != nil || p.terminating.Load() > 0:
		case errors.Is(err, errTimeout) || errors.Is(err, errNoDaemon):
			failures++
			if failures >= maxFailures {
				if !p.servesClients() {
					return fmt.Errorf("%w; it is being replaced", err)
				}
				p.keepUnresponsive(daemon, err)
				next = healthInterval
			}
		default: // Its clients run on.
			p.update(func(s *State) { s.Problem = err })
		}
		if !p.trigger.Wait(ctx, next) {
			return context.Cause(ctx)
		}
	}
}

// servesClients reports whether replacing the daemon would end a client. A daemon that misses
// its deadlines may only be starved of memory or CPU, which is no reason to do that.
func (p *Pool) servesClients() bool {
	// An adopted daemon that has never answered has not named its server.
	server := p.State().Server
	return (server.PID == 0 || server.Alive()) && p.host.HasClients(p.GPUs)
}

func (p *Pool) keepUnresponsive(daemon proc.ID, cause error) {
	_ = daemon.Signal(unix.SIGCONT) // In case a signal has suspended it.
	kept := problem.MPSNotReady.New("%v, and is kept for the sake of its running clients", cause).
		WithRemedy("mpsd replaces it once they have ended, and `mpshare drain --force` ends them now")
	p.update(func(s *State) { s.Problem = kept })
}
