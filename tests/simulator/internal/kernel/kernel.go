// Package kernel plays NVIDIA's kernel module: the one process that knows the
// GPUs and what runs on them. Like the real one, it learns who a caller is from
// Linux, and frees what a process held when its last descriptor is released.
// Who may reach an MPS server is left to package mps.
package kernel

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/tests/simulator"
	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

// The ways in which a process holds the driver.
const (
	asNVML     = "nvml"
	asServer   = "server"
	asMPS      = "mps"
	asCompute  = "compute"
	asGraphics = "graphics"
)

// refused is the code of a failure that is neither NVML's nor CUDA's.
const refused = 1

type kernel struct {
	driver   node.Driver
	hardware Hardware
	listener *net.UnixListener

	// mu guards the rest, every session and each device's mode. Requests run with it held.
	mu           sync.Mutex
	changed      *sync.Cond
	sessions     []*session
	faults       []simulator.Fault
	serverFaults int
}

// session is one connection.
type session struct {
	wire.Peer
	command string
	// fd is open until the session is gone.
	fd int
	// role is empty while the session doesn't hold the driver.
	role string
	// gone means that the process has hung up. The session stays listed while its descriptors are kept.
	gone        bool
	descriptors []*descriptor
	cudaState
	serverState
	eventState
}

type handler func(*kernel, *session, wire.Words) (wire.Words, *wire.Error)

var handlers = map[string]handler{
	"version": (*kernel).version, "cuda-version": (*kernel).cudaVersion,

	"status": (*kernel).status, "stage": (*kernel).stage, "clear": (*kernel).clear, "unload": (*kernel).unload,

	"nvml-init": (*kernel).nvmlInit, "count": (*kernel).count, "by-index": (*kernel).byIndex,
	"by-uuid": (*kernel).byUUID, "mig": (*kernel).migByIndex, "query": (*kernel).query,
	"set-mode": (*kernel).setMode, "watch": (*kernel).watch, "next-xid": (*kernel).nextXid,

	"cuda-init": (*kernel).cudaInit, "cuda-count": (*kernel).cudaCount, "hold": (*kernel).hold,
	"describe": onDevice(describe), "attribute": onDevice(attribute),
	"retain": onDevice(retain(bareContext)), "retain-pytorch": onDevice(retain(pytorchContext)), "libraries": inContext(loadLibraries),
	"allocate": inContext(allocate), "free": inContext(free), "memory-info": inContext(memoryInfo),
	"launch": inContext(launch), "synchronize": inContext(synchronize), "illegal-access": inContext(accessIllegally),
	"release": inContext(releaseContext),

	"server-silent": (*kernel).serverSilent, "server-init": (*kernel).serverInit, "server-log": (*kernel).serverLog,
	"server-state": (*kernel).serverReport, "terminate": (*kernel).terminate,
}

// Serve answers requests until the driver is unloaded.
func Serve(listener *net.UnixListener, n node.Node) error {
	k := &kernel{driver: n.Driver, hardware: NewHardware(n.GPUs), listener: listener}
	k.changed = sync.NewCond(&k.mu)
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return nil
		}
		if err != nil {
			return err
		}
		go k.serve(wire.NewConn(conn))
	}
}

func (k *kernel) serve(conn *wire.Conn) {
	defer conn.Close()
	peer, err := conn.Peer()
	if err != nil {
		return
	}
	command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", peer.PID))
	s := &session{Peer: peer, fd: conn.FD(), command: strings.TrimSuffix(string(command), "\n")}
	k.update(func() { k.sessions = append(k.sessions, s) })
	defer k.awaitRelease(s)
	for {
		request, err := conn.Receive()
		if err != nil {
			return
		}
		// Reading goes on meanwhile, to notice a process that dies while it waits.
		go func() { conn.Reply(k.handle(s, request)) }()
	}
}

func (k *kernel) awaitRelease(s *session) {
	for listed := true; ; time.Sleep(keptPoll) {
		k.update(func() {
			k.hangUp(s)
			listed = slices.Contains(k.sessions, s)
		})
		if !listed {
			return
		}
	}
}

func (k *kernel) handle(s *session, request wire.Words) (reply wire.Words, failure *wire.Error) {
	failure = wire.Errorf(refused, "unknown request %q", request[0])
	k.update(func() {
		k.removeClosed()
		if handle, ok := handlers[request[0]]; ok && !s.gone {
			reply, failure = handle(k, s, request[1:])
		}
	})
	return reply, failure
}

func (k *kernel) update(change func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	change()
	k.changed.Broadcast()
}

const forever = 100 * 365 * 24 * time.Hour

// wait lets other requests run until done, and reports false if the time ran out or the process went.
func (k *kernel) wait(s *session, limit time.Duration, done func() bool) bool {
	expired := false
	timer := time.AfterFunc(limit, func() { k.update(func() { expired = true }) })
	defer timer.Stop()
	for !s.gone && !done() {
		if expired {
			return false
		}
		k.changed.Wait()
	}
	return !s.gone
}

// release frees all that a session holds.
func (k *kernel) release(s *session) {
	if s.server != nil {
		k.detach(s)
	}
	for _, client := range k.clientsOf(s) {
		client.end(wire.Errorf(cudaRPCFailure, "the MPS server has gone"))
	}
	s.role, s.views, s.watched = "", nil, nil
}

// removeClosed removes the sessions whose peers have hung up, without waiting for their
// goroutines to notice. So a process that is known to have ended holds nothing.
func (k *kernel) removeClosed() {
	sessions := slices.Clone(k.sessions)
	sockets := make([]unix.PollFd, len(sessions))
	for i, s := range sessions {
		sockets[i].Fd = int32(s.fd)
	}
	for {
		if _, err := unix.Poll(sockets, 0); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	for i, s := range sessions {
		if s.gone || sockets[i].Revents&unix.POLLHUP != 0 {
			k.hangUp(s)
		}
	}
}

// hangUp removes a session, unless its descriptors are kept.
func (k *kernel) hangUp(s *session) {
	s.gone = true
	if s.isKept() {
		return
	}
	s.closeDescriptors()
	k.release(s)
	k.sessions = slices.DeleteFunc(k.sessions, func(other *session) bool { return other == s })
}

func (k *kernel) version(*session, wire.Words) (wire.Words, *wire.Error) {
	return wire.Words{string(k.driver)}, nil
}

func (k *kernel) cudaVersion(*session, wire.Words) (wire.Words, *wire.Error) {
	version := 12000
	for branch, cuda := range map[int]int{535: 12020, 550: 12040, 555: 12050, 560: 12060, 570: 12080, 580: 13000} {
		if k.driver.Branch() >= branch {
			version = max(version, cuda)
		}
	}
	return wire.Numbers(version), nil
}
