package mps

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/wait"
)

var errStarting = errors.New("MPS is starting")

// State is a pool at one moment.
type State struct {
	// Problem is nil while the pool takes clients.
	Problem error
	Daemon  proc.ID
	// Server is zero until one has finished starting.
	Server    proc.ID
	ServerUID uint32
	MultiUser bool
	// FaultedAt is when the server was found in the FAULT state, if it is in it.
	FaultedAt time.Time
	// Wedged means that the fault is one that the server doesn't own up to. It lasts until the server is replaced.
	Wedged bool
	// Stalled means that Problem is only that new clients hang. The server is kept while it has others.
	Stalled bool
	// Restarts counts the daemons that were replaced, and Faults the faults that were found.
	Restarts, Faults int
}

// Starting reports whether the pool's first start has yet to work or fail.
func (s State) Starting() bool { return errors.Is(s.Problem, errStarting) }

// Host is what a pool needs of the node.
type Host struct {
	Install driver.Install
	// HasClients reports whether any process may be using MPS on these GPUs.
	HasClients func(gpus []string) bool
	Log        logrus.FieldLogger
}

// Pool is one control daemon under supervision.
type Pool struct {
	Spec
	host    Host
	log     logrus.FieldLogger
	trigger wait.Trigger
	cancel  context.CancelFunc
	done    chan struct{}
	// terminating counts the clients being terminated, which can keep a sound daemon from answering.
	terminating atomic.Int32
	// retry cuts short the back-off after a server's failure.
	retry atomic.Bool

	// mu guards the rest.
	mu    sync.Mutex
	state State
	// changed is closed and replaced whenever state changes.
	changed chan struct{}
	// wanted has the uid of each call that waits for a server of its own.
	wanted []uint32
	// wedged is the last server that failed the canary, and stalled has the one that keeps it waiting, by GPU.
	wedged  proc.ID
	stalled map[string]proc.ID
}

// Start starts a pool. Its supervision ends with ctx; its daemon runs until Stop.
func Start(ctx context.Context, spec Spec, host Host) *Pool {
	return Found{Spec: spec, multiUser: spec.MultiUser}.Adopt(ctx, host)
}

// Adopt supervises a daemon that is already running.
func (f Found) Adopt(ctx context.Context, host Host) *Pool {
	ctx, cancel := context.WithCancel(ctx)
	p := &Pool{
		Spec: f.Spec, host: host, log: host.Log.WithField("pool", f.Name()),
		trigger: wait.NewTrigger(), cancel: cancel, done: make(chan struct{}), changed: make(chan struct{}),
		stalled: map[string]proc.ID{},
		state:   State{Problem: errStarting, Daemon: f.daemon, MultiUser: f.multiUser},
	}
	go p.supervise(ctx)
	return p
}

// State returns the pool's state, from memory.
func (p *Pool) State() State {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state
}

func (p *Pool) update(change func(*State)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	before := p.state
	change(&p.state)
	if problem := p.state.Problem; problem == nil && before.Problem != nil {
		p.log.WithFields(logrus.Fields{"daemon": p.state.Daemon.PID, "server": p.state.Server.PID}).Info("MPS is ready")
	} else if problem != nil && (before.Problem == nil || before.Problem.Error() != problem.Error()) {
		p.log.WithError(problem).Warn("MPS is not ready")
	}
	close(p.changed)
	p.changed = make(chan struct{})
}

// Await returns once a server is running, whoever it serves.
func (p *Pool) Await(ctx context.Context) error {
	return p.await(ctx, func(State) bool { return true })
}

// Serve returns once a server is running that takes this uid's clients. It replaces another uid's idle server.
func (p *Pool) Serve(ctx context.Context, uid uint32) error {
	p.mu.Lock()
	p.wanted = append(p.wanted, uid)
	p.mu.Unlock()
	defer func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		i := slices.Index(p.wanted, uid)
		p.wanted = slices.Delete(p.wanted, i, i+1)
	}()
	return p.await(ctx, func(s State) bool { return s.MultiUser || s.ServerUID == uid })
}

// OtherUserError means that the server kept serving another uid's clients.
type OtherUserError struct{ UID uint32 }

func (e OtherUserError) Error() string {
	return fmt.Sprintf("processes of uid %d are using its MPS server", e.UID)
}

func (p *Pool) await(ctx context.Context, suits func(State) bool) error {
	for first := true; ; first = false {
		p.mu.Lock()
		state, changed := p.state, p.changed
		p.mu.Unlock()
		running := state.Problem == nil && state.Server.Alive() && state.Daemon.Alive()
		if running && suits(state) {
			return nil
		}
		if first {
			p.trigger.Fire()
		}
		select {
		case <-changed:
			continue
		case <-ctx.Done():
		}
		switch {
		case running:
			return OtherUserError{state.ServerUID}
		case state.Problem != nil:
			return state.Problem
		}
		return fmt.Errorf("the MPS server did not finish starting in time; see %s", p.LogPath())
	}
}

// wantedUID returns the uid that has waited longest for a server.
func (p *Pool) wantedUID() (uint32, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.wanted) == 0 || p.state.MultiUser {
		return 0, false
	}
	return p.wanted[0], true
}

// Clients lists the processes that the server has.
func (p *Pool) Clients(ctx context.Context) ([]int, error) {
	ctl, err := p.control()
	if err != nil {
		return nil, err
	}
	return ctl.withPipeDir(p.privateDir()).clients(ctx, p.State().Server.PID)
}

// Terminate stops a client's work on the GPU, after which killing it harms no neighbour.
func (p *Pool) Terminate(ctx context.Context, client int) error {
	ctl, err := p.control()
	if err != nil {
		return err
	}
	return p.terminate(ctx, ctl.withPipeDir(p.privateDir()), client)
}

func (p *Pool) terminate(ctx context.Context, ctl control, client int) error {
	p.terminating.Add(1)
	defer p.terminating.Add(-1)
	if known := p.State().Server; known.Alive() {
		return ctl.terminateClient(ctx, known.PID, client)
	}
	// A new server, or an adopted daemon's, has clients before the next poll finds it.
	servers, err := ctl.servers(ctx)
	if err != nil {
		return err
	}
	if len(servers) == 0 {
		return errors.New("MPS has no server")
	}
	return ctl.terminateClient(ctx, servers[0], client)
}

// MarkWedged has a server treated as faulted, whatever it says of itself.
func (p *Pool) MarkWedged(server proc.ID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wedged = server
	p.trigger.Fire()
}

// MarkStalled says which server keeps new clients of a GPU waiting. The zero ID is none.
func (p *Pool) MarkStalled(uuid string, server proc.ID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stalled[uuid] != server {
		p.stalled[uuid] = server
		p.trigger.Fire()
	}
}

func (p *Pool) marks(server proc.ID) (wedged, stalled bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.wedged == server, slices.Contains(slices.Collect(maps.Values(p.stalled)), server)
}

// Recheck has the server's state read again now.
func (p *Pool) Recheck() { p.trigger.Fire() }

// Retry has a server started now, as what stopped the last one has gone.
func (p *Pool) Retry() {
	p.retry.Store(true)
	p.trigger.Fire()
}

// Stop ends the daemon and its servers. The pool's folder stays, for a daemon that follows.
func (p *Pool) Stop(ctx context.Context) {
	p.Detach()
	daemon := p.State().Daemon
	if ctl, err := p.control(); err == nil && daemon.Alive() {
		// Its exit status means nothing here, and what doesn't quit is killed.
		_, _ = ctl.withPipeDir(p.privateDir()).run(ctx, "quit -t 2")
		quitting, cancel := context.WithTimeout(ctx, exchangeTimeout)
		daemon.Wait(quitting)
		cancel()
	}
	p.killAll(ctx, daemon)
	p.log.Info("MPS has stopped")
}

// Detach returns once supervision has ended, with the daemon still running.
func (p *Pool) Detach() {
	p.cancel()
	<-p.done
}

// control looks for the programs each time, as they may be installed after the libraries.
func (p *Pool) control() (control, error) {
	program, err := p.host.Install.Program(driver.ControlProgram)
	dirs := []string{filepath.Dir(program)}
	if server, err := p.host.Install.Program(driver.ServerProgram); err == nil {
		dirs = append(dirs, filepath.Dir(server))
	}
	return control{program, p.environment(slices.Compact(dirs)...), exchangeTimeout}, err
}
