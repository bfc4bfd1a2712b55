package mpsd

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
)

// envHandOver has the descriptors that mpsd passes to its next self: the lock, then the socket.
const envHandOver = "MPSD_HAND_OVER"

// socket is mpsd's listening socket, with the lock that makes it the only mpsd of its state directory.
type socket struct {
	stateDir   string
	lock, file *os.File
	// bound is the socket's file as it was made.
	bound os.FileInfo
}

func listen(stateDir string) (*socket, error) {
	var lockFD, socketFD int
	if _, err := fmt.Sscan(os.Getenv(envHandOver), &lockFD, &socketFD); err == nil {
		unix.CloseOnExec(lockFD)
		unix.CloseOnExec(socketFD)
		bound, _ := os.Stat(api.SocketIn(stateDir)) // If it has gone, it is made again.
		return &socket{stateDir, os.NewFile(uintptr(lockFD), "lock"), os.NewFile(uintptr(socketFD), "socket"), bound}, os.Unsetenv(envHandOver)
	}
	s := &socket{stateDir: stateDir}
	if err := s.open(); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// isInPlace reports whether the socket's path still leads to this socket.
func (s *socket) isInPlace() bool {
	now, err := os.Stat(api.SocketIn(s.stateDir))
	return err == nil && os.SameFile(now, s.bound)
}

// open takes the state directory and makes the socket in it, or does so again after either has been removed.
func (s *socket) open() error {
	s.close()
	// MPS's servers run as their clients' uids, and must be able to pass through.
	if err := errors.Join(os.MkdirAll(s.stateDir, 0o711), os.Chmod(s.stateDir, 0o711)); err != nil {
		return fmt.Errorf("make the state directory: %w", err)
	}
	var err error
	if s.lock, err = os.Open(s.stateDir); err != nil {
		return err
	}
	if err := unix.Flock(int(s.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return fmt.Errorf("another mpsd is using %s: %w", s.stateDir, err)
	}
	if s.file, err = bind(api.SocketIn(s.stateDir)); err == nil {
		s.bound, err = os.Stat(api.SocketIn(s.stateDir))
	}
	return err
}

func bind(path string) (*os.File, error) {
	_ = os.Remove(path) // A stale one; if it stays, the next step says why.
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path, Net: "unix"})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	defer func() { _ = listener.Close() }()
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, err
	}
	return listener.File()
}

func (s *socket) close() {
	_ = s.file.Close()
	_ = s.lock.Close()
}

// reexec replaces this process. The socket stays open, so callers wait and are not turned away.
func (s *socket) reexec() error {
	var fds string
	for _, file := range []*os.File{s.lock, s.file} {
		fd, err := unix.Dup(int(file.Fd())) // A duplicate stays open across exec.
		if err != nil {
			return err
		}
		fds += strconv.Itoa(fd) + " "
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return fmt.Errorf("start mpsd again: %w", unix.Exec(self, os.Args, append(os.Environ(), envHandOver+"="+fds)))
}

// rootOnly returns a listener that drops every other user's connections, whatever the socket's mode has become.
func (s *socket) rootOnly(log logrus.FieldLogger) (net.Listener, error) {
	listener, err := net.FileListener(s.file)
	if err != nil {
		return nil, err
	}
	return rootListener{listener, log}, nil
}

type rootListener struct {
	net.Listener
	log logrus.FieldLogger
}

func (l rootListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		peer, err := proc.Peer(conn)
		if err == nil && peer.Uid == 0 {
			return conn, nil
		}
		l.log.WithField("uid", peer.Uid).WithError(err).Warn("dropped a connection that is not root's")
		_ = conn.Close()
	}
}
