package mps

import (
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"

	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

const (
	// clientLaunches is how many servers are tried for one client.
	clientLaunches   = 6
	connectionFailed = 805
)

// server is the daemon's record of its one server.
type server struct {
	process *os.Process
	uid     int
	limits  wire.Limits
	// conn and shm are set once it is ready.
	conn *wire.Conn
	shm  string
	// attaching counts clients that have a ticket, and that the kernel module may not know yet.
	attaching int
	// A draining server ends when it has no clients, and a stopping one has been told to end.
	draining, stopping bool
}

// waiter wants a server for a uid: it is a client, or a start_server command.
type waiter struct {
	uid      int
	launches int
	client   *wire.Conn
	admitted *server
}

func (s *server) report() wire.Server {
	var report wire.Server
	if reply, err := wire.Ask("server-state", strconv.Itoa(s.process.Pid)); err == nil {
		_ = json.Unmarshal([]byte(reply.At(0)), &report)
	}
	return report
}

// stop asks a server that is ready to end.
func (s *server) stop() {
	s.stopping = true
	_ = s.conn.Send("exit")
}

// force ends any server, unless the daemon's parent left SIGINT ignored.
func (s *server) force() {
	s.stopping = true
	_ = s.process.Signal(os.Interrupt)
}

func (d *daemon) serverUID(uid int) int {
	if d.multiUser {
		return 0
	}
	return uid
}

func (d *daemon) serveClient(c caller) {
	w := &waiter{uid: d.serverUID(c.UID), launches: clientLaunches, client: c.Conn}
	d.update(func() {
		state := "Server is not ready, push client to pending list"
		if s := d.server; s != nil && s.conn != nil && s.uid == w.uid {
			state = "Server already exists"
		}
		d.log.printf("NEW CLIENT %d from user %d: %s", c.PID, w.uid, state)
		d.pending = append(d.pending, w)
	})
	// The client hangs up once it has attached, or given up.
	_, _ = c.Receive()
	d.update(func() {
		d.pending = slices.DeleteFunc(d.pending, func(other *waiter) bool { return other == w })
		if w.admitted != nil {
			w.admitted.attaching--
		}
	})
}

func (d *daemon) serveServer(c caller) {
	ready, err := c.Receive()
	if err != nil {
		return
	}
	d.update(func() {
		s := d.server
		switch {
		case s == nil || s.process.Pid != c.PID:
			d.log.printf("NEW SERVER %d: Ignoring connection from user", c.PID)
			_ = c.Send("exit")
		case ready[0] == "ready":
			d.log.printf("NEW SERVER %d: Ready", c.PID)
			s.conn, s.shm = c.Conn, ready.At(1)
			if s.stopping {
				s.stop()
			}
		default:
			d.log.printf("Server encountered a fatal exception. Shutting down")
			_ = c.Send("exit")
		}
	})
	_, _ = c.Receive()
}

// scheduleLocked starts the server that is wanted, admits its clients, and ends it when it is in the way.
func (d *daemon) scheduleLocked() {
	s, quitting := d.server, len(d.quitWaiters) > 0
	if s == nil {
		if quitting {
			d.exitLocked()
		}
		if len(d.pending) > 0 {
			d.launchLocked(d.pending[0].uid)
		}
		return
	}
	if s.conn == nil || s.stopping {
		return
	}
	if !quitting && !s.draining {
		d.pending = slices.DeleteFunc(d.pending, s.admit)
	}
	if (quitting || s.draining || len(d.pending) > 0) && s.attaching == 0 && len(s.report().Clients) == 0 {
		s.stop()
	}
}

func (s *server) admit(w *waiter) bool {
	if w.uid != s.uid {
		return false
	}
	if w.client != nil {
		w.admitted = s
		s.attaching++
		w.client.Reply(wire.Words{s.shm, wire.JSON(wire.Ticket{Server: s.process.Pid, Limits: s.limits})}, nil)
	}
	return true
}

func (d *daemon) launchLocked(uid int) {
	cmd := reexec(stageServer)
	cmd.Path = "/proc/self/exe" // The uid may not be able to reach this program by its name.
	if d.multiUser {
		cmd.Env = append(cmd.Env, multiUserVariable+"=1")
	}
	if uid != os.Getuid() {
		credential := &syscall.Credential{Uid: uint32(uid), Gid: uint32(os.Getgid()), NoSetGroups: true}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: credential}
	}
	if err := cmd.Start(); err != nil {
		d.log.printf("Failed to start server using uid %d, error: %v", uid, err)
		d.launchFailedLocked(uid)
		return
	}
	logger{d.log.out, d.log.name, cmd.Process.Pid}.printf("Starting new server %d for user %d", cmd.Process.Pid, uid)
	s := &server{process: cmd.Process, uid: uid, limits: wire.Limits{Percentage: d.defaults.Percentage, MiB: maps.Clone(d.defaults.MiB)}}
	d.server = s
	go func() {
		_ = cmd.Wait()
		d.update(func() { d.reapLocked(s, cmd.ProcessState) })
	}()
}

func (d *daemon) reapLocked(s *server, state *os.ProcessState) {
	d.server, d.status = nil, max(state.ExitCode(), 0)
	d.log.printf("Server %d exited with status %d", s.process.Pid, d.status)
	if s.conn == nil {
		d.launchFailedLocked(s.uid)
	} else if s.shm != noShm {
		_ = os.Remove(s.shm)
	}
}

func (d *daemon) launchFailedLocked(uid int) {
	d.pending = slices.DeleteFunc(d.pending, func(w *waiter) bool {
		if w.uid == uid {
			w.launches--
		}
		if w.launches == 0 && w.client != nil {
			w.client.Reply(nil, wire.Errorf(connectionFailed, "no MPS server would start"))
		}
		return w.launches == 0
	})
}

// execServer becomes the server that is on PATH, or fails without a word.
func execServer() int {
	_ = os.Unsetenv(stageVariable)
	if path, err := exec.LookPath(serverProgram); err == nil {
		_ = syscall.Exec(path, []string{serverProgram}, os.Environ())
	}
	return 1
}
