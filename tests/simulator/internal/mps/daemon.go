package mps

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

// maxPipeDirectory is the longest path, in bytes, that NVIDIA's daemon takes.
const maxPipeDirectory = 87

type daemon struct {
	driver    node.Driver
	multiUser bool
	log       logger
	lock      *os.File

	// mu guards the rest, and the server's fields.
	mu       sync.Mutex
	server   *server
	pending  []*waiter
	defaults wire.Limits
	priority int
	// quitWaiters are the front ends that wait for the daemon to end.
	quitWaiters []*wire.Conn
	// status is the last server's exit status, which becomes the daemon's.
	status int
}

func runDaemon(driver node.Driver, f flags) int {
	_ = os.Unsetenv(stageVariable)
	d := &daemon{driver: driver, multiUser: f.multiUser, defaults: wire.Limits{Percentage: 100, MiB: map[string]int{}}}
	var controlLog, serverLog io.Writer = os.Stdout, os.Stdout
	if !f.foreground {
		controlLog, serverLog = openLogs()
	}
	d.log = logger{controlLog, "Control", os.Getpid()}
	if err := d.open(serverLog); err != nil {
		fmt.Print(err)
		return 1
	}
	if !f.foreground {
		fmt.Print("\x00")
		_ = unix.Dup3(unix.Stderr, unix.Stdout, 0) // Standard error is /dev/null.
	}
	// Only the kernel module knows when a server's last client has gone.
	for range time.Tick(50 * time.Millisecond) {
		d.update(func() {})
	}
	return 0
}

// startError is a failure in the daemon's own words.
type startError string

func (c startError) Error() string { return string(c) }

// open fills the pipe directory and starts to listen.
func (d *daemon) open(serverLog io.Writer) error {
	unix.Umask(0)
	dir := pipePath("")
	err := os.Mkdir(dir, 0o777)
	if err == nil || errors.Is(err, fs.ErrExist) {
		d.lock, err = os.OpenFile(pipePath(controlSocket+"_lock"), os.O_RDWR|os.O_CREATE, 0o666)
	}
	if err != nil {
		return startError("Cannot access CUDA_MPS_PIPE_DIRECTORY=" + dir + "\n")
	}
	if unix.Flock(int(d.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		return startError("An instance of this daemon is already running\n")
	}
	if err := recordServerLog(serverLog); err != nil {
		return err
	}
	if len(dir) > maxPipeDirectory {
		return startError("")
	}
	d.log.printf("Starting control daemon using socket %s", pipePath(controlSocket))
	d.log.printf("To connect CUDA applications to this daemon, set env CUDA_MPS_PIPE_DIRECTORY=%s", dir)
	if d.since550() {
		if err := os.WriteFile(pipePath(pidFile), []byte(strconv.Itoa(os.Getpid())), 0o666); err != nil {
			return err
		}
	}
	return errors.Join(d.listen(privilegedSocket, 0o755), d.listen(controlSocket, 0o666))
}

func (d *daemon) since550() bool { return d.driver.Branch() >= 550 }

func recordServerLog(out io.Writer) error {
	_ = os.Remove(pipePath(logFIFO))
	if err := unix.Mkfifo(pipePath(logFIFO), 0o777); err != nil {
		return err
	}
	// Being a writer too, it never reads an end of file.
	fifo, err := os.OpenFile(pipePath(logFIFO), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	go func() { _, _ = io.Copy(struct{ io.Writer }{out}, struct{ io.Reader }{fifo}) }()
	return nil
}

func (d *daemon) listen(name string, mode fs.FileMode) error {
	_ = os.Remove(pipePath(name))
	listener, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: pipePath(name)})
	if err != nil {
		return err
	}
	go func() {
		for {
			conn, err := listener.AcceptUnix()
			if err != nil {
				d.log.printf("Unable to accept connection")
				os.Exit(1)
			}
			go d.serve(wire.NewConn(conn), name == privilegedSocket)
		}
	}()
	return os.Chmod(pipePath(name), mode)
}

// caller is a connection to the daemon.
type caller struct {
	*wire.Conn
	wire.Peer
	privileged bool
}

func (d *daemon) serve(conn *wire.Conn, privileged bool) {
	defer conn.Close()
	d.log.printf("Accepting connection...")
	peer, err := conn.Peer()
	if err != nil {
		return
	}
	c := caller{conn, peer, privileged}
	for {
		request, err := conn.Receive()
		if err != nil {
			return
		}
		switch request[0] {
		case "hello":
			// A real client probes with a connection of its own.
			d.log.printf("User did not send valid credentials")
			d.log.printf("Accepting connection...")
			conn.Reply(wire.Words{"gpusim", strconv.Itoa(d.driver.Branch())}, nil)
			continue
		case "ui":
			d.serveFrontEnd(c)
		case "client":
			d.serveClient(c)
		case "server":
			d.serveServer(c)
		default:
			d.log.printf("Unknown type of connection")
		}
		return
	}
}

// update makes a change, and then whatever follows from it.
func (d *daemon) update(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
	d.scheduleLocked()
}

func (d *daemon) exitLocked() {
	d.log.printf("Exit with status %d", d.status)
	_ = os.Remove(pipePath(logFIFO))
	_ = os.Remove(pipePath(pidFile))
	_ = d.lock.Close()
	for _, conn := range d.quitWaiters {
		_ = conn.Send(strconv.Itoa(min(d.status, 1)))
	}
	os.Exit(d.status)
}
