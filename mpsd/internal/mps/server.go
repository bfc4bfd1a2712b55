package mps

import (
	"context"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/proc"
)

const (
	// healthInterval is the pace of a sound pool. Deaths are seen at once; hangs and faults take a look.
	healthInterval = 2 * time.Second
	retryInterval  = 500 * time.Millisecond
	// appearTimeout is how long a server that was asked for may take to be listed.
	appearTimeout = 2 * time.Second
	// recoveryTimeout is how long a faulted server gets to recover by itself.
	recoveryTimeout = 5 * time.Second
	// slowStart is when a server's start is reported as a problem, and startTimeout when it is given up.
	slowStart    = 15 * time.Second
	startTimeout = 90 * time.Second
)

var errFault = problem.MPSServerFault.New("the MPS server has had a fatal GPU fault, and is waiting for the affected clients to end")

// serverKeeper keeps a server running in one daemon. With none, CUDA could take an exclusive GPU without MPS.
type serverKeeper struct {
	pool *Pool
	// base has no pipe directory; ctl reaches the daemon.
	base, ctl control
	// askedAt is when a server was asked for that has not yet started, and logMark the log's size then.
	askedAt time.Time
	logMark int64
	// notBefore holds back the next start after a failure.
	notBefore time.Time
	backoff   time.Duration
	// leaving is a server that has been told to make way for another uid's.
	leaving proc.ID
}

// step looks at the server once, and returns when to look again. An error is from an exchange with the daemon.
func (k *serverKeeper) step(ctx context.Context) (time.Duration, error) {
	if known := k.pool.State().Server; known.Alive() {
		return k.tend(ctx, known) // One exchange and not two: each is a process.
	}
	pids, err := k.ctl.servers(ctx)
	if err != nil {
		return retryInterval, err
	}
	for _, pid := range pids {
		if server, err := proc.Find(pid); err == nil {
			return k.tend(ctx, server.ID)
		}
	}
	if k.pool.State().Server.PID != 0 {
		// The pool stays open: a new server takes a moment, and the gate waits for it.
		k.pool.update(func(s *State) { s.Server, s.FaultedAt = proc.ID{}, time.Time{} })
	}
	if !k.askedAt.IsZero() {
		log := readLog(k.pool.LogPath(), k.logMark)
		if !serverExited.MatchString(log) && time.Since(k.askedAt) < appearTimeout {
			return pace(k.askedAt), nil
		}
		k.fail(k.pool.diagnose(ctx, k.base, log))
	}
	retryNow := k.pool.retry.Swap(false)
	if delay := time.Until(k.notBefore); !retryNow && delay > 0 {
		return min(delay, healthInterval), nil
	}
	if len(pids) > 0 { // The daemon has yet to notice that this one has ended.
		return launchPoll, nil
	}
	uid, _ := k.pool.wantedUID()
	k.askedAt, k.logMark = time.Now(), logSize(k.pool.LogPath())
	return launchPoll, k.ctl.startServer(ctx, uid)
}

func (k *serverKeeper) fail(err error) {
	k.backoff = longer(k.backoff)
	k.askedAt, k.notBefore = time.Time{}, time.Now().Add(k.backoff)
	k.pool.update(func(s *State) { s.Problem = err })
}

// pace looks often at what has just begun, and less so as it drags on.
func pace(since time.Time) time.Duration {
	return min(max(time.Since(since)/4, launchPoll), retryInterval)
}

func (k *serverKeeper) tend(ctx context.Context, server proc.ID) (time.Duration, error) {
	if server == k.leaving {
		return retryInterval, nil // Its end fires the trigger.
	}
	state, err := k.ctl.serverState(ctx, server.PID)
	if err != nil {
		return retryInterval, err
	}
	if state == stateUntold && k.loggedReady(server) {
		state = stateActive
	}
	if state != stateActive && state != stateFault {
		return k.awaitStart(server), nil
	}
	uid, err := proc.UID(server.PID)
	if err != nil {
		return launchPoll, nil //nolint:nilerr // The server has just ended, which is not the daemon's failure.
	}
	k.askedAt, k.backoff = time.Time{}, 0
	if k.pool.State().Server != server {
		go func() {
			server.Wait(ctx)
			k.pool.trigger.Fire()
		}()
	}
	k.pool.update(func(s *State) {
		s.Server, s.ServerUID = server, uid
		if state == stateActive {
			s.Problem, s.FaultedAt = nil, time.Time{}
		} else if s.FaultedAt.IsZero() {
			s.Problem, s.FaultedAt = errFault, time.Now()
		}
	})
	if state == stateFault {
		return retryInterval, k.endIfStuck(ctx, server)
	}
	if wanted, ok := k.pool.wantedUID(); ok && wanted != uid {
		return retryInterval, k.makeWay(ctx, server)
	}
	return healthInterval, nil
}

// loggedReady is for drivers that can't be asked. A server past the timeout has started, or it would have been ended.
func (k *serverKeeper) loggedReady(server proc.ID) bool {
	if server == k.pool.State().Server || k.askedAt.IsZero() && server.Age() > startTimeout {
		return true
	}
	ready := fmt.Sprintf("NEW SERVER %d: Ready", server.PID)
	return strings.Contains(readLog(k.pool.LogPath(), 0), ready) || strings.Contains(readLog(k.pool.LogPath()+".1", 0), ready)
}

func (k *serverKeeper) awaitStart(server proc.ID) time.Duration {
	if server == k.pool.State().Server { // It ran, so it is on its way out.
		return retryInterval
	}
	stuck := problem.MPSServerStuck.New("the MPS server has not finished starting after %s", slowStart).
		WithRemedy("%s, and see %s", problem.MPSServerStuck.Remedy, k.pool.LogPath())
	switch age := server.Age(); {
	case age > startTimeout:
		_ = server.Signal(unix.SIGKILL) // It may have ended by itself.
		k.fail(stuck)
	case age > slowStart:
		k.pool.update(func(s *State) { s.Problem = stuck })
	}
	return pace(time.Now().Add(-server.Age()))
}

// endIfStuck ends a faulted server that has not recovered although its clients have gone.
func (k *serverKeeper) endIfStuck(ctx context.Context, server proc.ID) error {
	if time.Since(k.pool.State().FaultedAt) < recoveryTimeout {
		return nil
	}
	clients, err := k.ctl.clients(ctx, server.PID)
	if err == nil && len(clients) == 0 {
		_ = server.Signal(unix.SIGKILL) // It may have ended by itself.
	}
	return err
}

// makeWay shuts down a server if it is idle.
func (k *serverKeeper) makeWay(ctx context.Context, server proc.ID) error {
	clients, err := k.ctl.clients(ctx, server.PID)
	if err != nil || len(clients) > 0 {
		return err
	}
	if err := k.ctl.shutdownServer(ctx, server.PID); err != nil {
		return err
	}
	k.leaving = server
	k.pool.update(func(s *State) { s.Server = proc.ID{} })
	return nil
}
