package guardian

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	// pingInterval is how often a request is repeated, and answerTimeout how long it may go unanswered.
	pingInterval  = time.Second
	answerTimeout = 10 * time.Second
	restartDelay  = 50 * time.Millisecond
	maxDelay      = 5 * time.Second
	// exitTimeout is how long a guardian that holds nothing gets to exit.
	exitTimeout = time.Second
)

var errNotNeeded = errors.New("no GPU is in a pool")

// Options are what a Supervisor works with.
type Options struct {
	// Hold is how long a dead client is held. With 0 there is no guardian.
	Hold     time.Duration
	StateDir string
	// GPUs returns the GPUs whose clients are to be guarded.
	GPUs func() []string
	// Detach frees a new process from what would end it along with mpsd.
	Detach func(pid int) error
	Log    logrus.FieldLogger
}

// State is the guardian at one moment.
type State struct {
	// PID is 0 while there is none.
	PID     int
	Clients int
	// Problem says why clients are not guarded, although the config wants that.
	Problem *problem.Problem
}

// Supervisor keeps a guardian running for mpsd, and tells it the clients.
type Supervisor struct {
	Options
	changed wait.Trigger

	// mu guards the rest.
	mu      sync.Mutex
	clients map[string][]proc.ID
	pid     int
	latest  report
	problem *problem.Problem
}

// New returns a supervisor that has no guardian yet.
func New(options Options) *Supervisor {
	return &Supervisor{Options: options, changed: wait.NewTrigger(), clients: map[string][]proc.ID{}}
}

// Guard names all of a GPU's clients. One that no GPU has any more is let go at once, dead or alive.
func (s *Supervisor) Guard(uuid string, clients []proc.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if before, known := s.clients[uuid]; !known || !slices.Equal(before, clients) {
		s.clients[uuid] = clients
		s.changed.Fire()
	}
}

// Holds reports whether a client has died, and the guardian has yet to let go of it.
func (s *Supervisor) Holds(client proc.ID) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Contains(s.latest.Dead, client)
}

// Active reports whether a client that died now would be held.
func (s *Supervisor) Active() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pid != 0 && s.problem == nil
}

// State returns the guardian's state, from memory.
func (s *Supervisor) State() State {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pid == 0 {
		return State{Problem: s.problem}
	}
	return State{PID: s.pid, Clients: len(s.clientsLocked()), Problem: s.problem}
}

func (s *Supervisor) clientsLocked() []proc.ID {
	all := map[proc.ID]bool{}
	for _, ids := range s.clients {
		for _, id := range ids {
			all[id] = true
		}
	}
	return slices.Collect(maps.Keys(all))
}

func (s *Supervisor) setProblem(p *problem.Problem) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p != nil && (s.problem == nil || *s.problem != *p) {
		s.Log.WithField("code", p.Code).Warn(p.Error())
	}
	s.problem = p
}

// Run returns when ctx ends. The guardian then runs on, if it has clients.
func (s *Supervisor) Run(ctx context.Context) {
	if s.Hold == 0 {
		s.retireOthers(0)
		return
	}
	if err := proc.CanCopyDescriptors(); err != nil {
		s.setProblem(problem.GuardianUnsupported.New("mpsd can't copy a process's descriptors (%v), so there is no guardian", err))
		return
	}
	for delay := restartDelay; ctx.Err() == nil; {
		if len(s.GPUs()) == 0 {
			s.setProblem(nil)
			s.changed.Wait(ctx, pingInterval)
			continue
		}
		began := time.Now()
		err := s.runGuardian(ctx)
		if ctx.Err() != nil || errors.Is(err, errNotNeeded) {
			continue
		}
		s.setProblem(problem.GuardianDown.New("the guardian is being replaced: %v", err))
		if time.Since(began) > pingInterval {
			delay = restartDelay
		}
		wait.Sleep(ctx, delay)
		delay = min(2*delay, maxDelay)
	}
}

// runGuardian starts a guardian, and returns why it is given up.
func (s *Supervisor) runGuardian(ctx context.Context) error {
	requestsOut, requests, err := os.Pipe()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(context.WithoutCancel(ctx), "/proc/self/exe")
	cmd.Args, cmd.Env = []string{Name}, []string{envStateDir + "=" + s.StateDir, envHold + "=" + s.Hold.String()}
	cmd.Env = append(cmd.Env, "GOMAXPROCS=2", "GOGC=25") // It has little to do, and should stay small.
	cmd.Dir, cmd.Stdin, cmd.SysProcAttr = "/", requestsOut, &syscall.SysProcAttr{Setsid: true}
	reports, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	_ = requestsOut.Close()
	if err != nil {
		_ = requests.Close()
		return err
	}
	if err := s.Detach(cmd.Process.Pid); err != nil {
		s.Log.WithError(err).Warn("the guardian may not outlive mpsd")
	}

	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	exited := make(chan struct{})
	go func() {
		s.readReports(ctx, cmd.Process.Pid, reports)
		giveUp(errors.New("it has exited"))
		_ = cmd.Wait() // Its status says nothing more.
		close(exited)
	}()
	giveUp(s.sendRequests(ctx, cmd.Process.Pid, requests))

	s.mu.Lock()
	s.pid, s.latest = 0, report{}
	s.mu.Unlock()
	if len(s.GPUs()) > 0 {
		_ = requests.Close()
		return context.Cause(ctx)
	}
	// With no pool there is nothing to protect, and a drain waits for the driver to be free.
	_ = cmd.Process.Kill()
	_ = requests.Close()
	select {
	case <-exited:
	case <-time.After(exitTimeout):
	}
	return errNotNeeded
}

func (s *Supervisor) readReports(ctx context.Context, pid int, reports io.Reader) {
	for lines := json.NewDecoder(reports); ; {
		var r report
		if lines.Decode(&r) != nil {
			return
		}
		s.mu.Lock()
		current := ctx.Err() == nil
		if current {
			s.pid, s.latest = pid, r
		}
		s.mu.Unlock()
		if current && r.Error != "" {
			s.setProblem(problem.GuardianDown.New("the guardian can't copy a client's descriptors: %s", r.Error))
		} else if current {
			s.setProblem(nil)
		}
	}
}

// sendRequests tells the guardian the clients whenever they change, until it fails or is not needed.
func (s *Supervisor) sendRequests(ctx context.Context, pid int, requests *os.File) error {
	// complete is the first request that had every GPU's clients.
	complete, answered, answeredAt := 0, 0, time.Now()
	retireOthers := sync.OnceFunc(func() { go s.retireOthers(pid) })
	for serial := 1; ; serial++ {
		gpus := s.GPUs()
		s.mu.Lock()
		req, latest := request{serial, s.clientsLocked()}, s.latest
		unlisted := slices.ContainsFunc(gpus, func(uuid string) bool { _, listed := s.clients[uuid]; return !listed })
		s.mu.Unlock()
		if complete == 0 && !unlisted {
			complete = serial
		}
		if complete > 0 && latest.Serial >= complete && latest.Pending == 0 && latest.Error == "" {
			retireOthers()
		}
		if latest.Serial > answered {
			answered, answeredAt = latest.Serial, time.Now()
		}
		switch {
		case len(gpus) == 0:
			return errNotNeeded
		case serial > answered+int(answerTimeout/pingInterval) && time.Since(answeredAt) > answerTimeout:
			return fmt.Errorf("it has not answered for %s", answerTimeout)
		}
		_ = requests.SetWriteDeadline(time.Now().Add(answerTimeout)) // A pipe always takes one.
		if err := json.NewEncoder(requests).Encode(req); err != nil {
			return err
		}
		if !s.changed.Wait(ctx, pingInterval) {
			return nil
		}
	}
}

// retireOthers has this node's earlier guardians let go of the clients that live.
func (s *Supervisor) retireOthers(current int) {
	for _, p := range find(s.StateDir, s.Log) {
		if p.PID != current && p.PID != s.State().PID {
			_ = p.Signal(syscall.SIGTERM) // Here and below: it may have exited by itself.
			_ = p.Signal(syscall.SIGCONT)
		}
	}
}

// KillAll ends a node's guardians, and with them their hold on the driver. Call it only when no MPS server runs.
func KillAll(ctx context.Context, stateDir string, log logrus.FieldLogger) {
	ctx, cancel := context.WithTimeout(ctx, exitTimeout)
	defer cancel()
	for _, p := range find(stateDir, log) {
		_ = p.Signal(syscall.SIGKILL) // It may have exited by itself.
		p.Wait(ctx)
	}
}

func find(stateDir string, log logrus.FieldLogger) []proc.Info {
	all, err := proc.All()
	if err != nil {
		log.WithError(err).Warn("can't look for earlier guardians")
	}
	return slices.DeleteFunc(all, func(p proc.Info) bool {
		// A tenant can copy the name and the variable, but not the namespace.
		if p.Name != Name || !proc.SharesNamespace(p.PID, "pid") {
			return true
		}
		env, _ := proc.Environ(p.PID)
		return env[envStateDir] != stateDir
	})
}
