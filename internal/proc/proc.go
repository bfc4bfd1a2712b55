// Package proc reads, watches and signals processes. A process is known by its
// pid and its start time together, so a reused pid is never taken for it.
package proc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/wait"
)

// pollInterval is for kernels before 5.3, which have no pidfd to wait on.
const pollInterval = 200 * time.Millisecond

// ticksPerSecond is USER_HZ, which Linux keeps at 100.
const ticksPerSecond = 100

// ID is one process, for one boot. The zero ID is no process.
type ID struct {
	PID int `json:"pid"`
	// Start is in clock ticks since boot.
	Start uint64 `json:"start"`
}

// Info is what a live process says of itself.
type Info struct {
	ID
	Name    string
	Parent  int
	Session int
}

var procFS = sync.OnceValues(procfs.NewDefaultFS)

func open(pid int) (procfs.Proc, error) {
	fs, err := procFS()
	if err != nil {
		return procfs.Proc{}, err
	}
	return fs.Proc(pid)
}

// Find describes the process that has this pid now. It fails with os.ErrProcessDone if there is none.
func Find(pid int) (Info, error) {
	var stat procfs.ProcStat
	p, err := open(pid)
	if err == nil {
		stat, err = p.Stat()
	}
	// A process whose first thread has ended shows as a zombie while the others run.
	exited := (stat.State == "Z" || stat.State == "X") && stat.NumThreads <= 1
	if exited || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESRCH) {
		err = os.ErrProcessDone
	}
	if err != nil {
		return Info{}, fmt.Errorf("process %d: %w", pid, err)
	}
	return Info{ID: ID{PID: pid, Start: stat.Starttime}, Name: stat.Comm, Parent: stat.PPID, Session: stat.Session}, nil
}

// All lists the live processes, but for those that are stuck.
func All() ([]Info, error) {
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	var live []Info
	for _, p := range all {
		if info, err := Lookup(p.PID); err == nil {
			live = append(live, info)
		}
	}
	return live, nil
}

// Now is the Start that a process would have if it started now.
func Now() uint64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // It fails only for an unknown clock.
	return uint64(now.Nano() / int64(time.Second/ticksPerSecond))
}

// Age is how long ago the process started.
func (id ID) Age() time.Duration {
	return time.Duration(int64(Now())-int64(id.Start)) * (time.Second / ticksPerSecond)
}

// Alive reports whether the process still runs. One that can't be read counts as running.
func (id ID) Alive() bool {
	info, err := Lookup(id.PID)
	return info.ID == id && err == nil || err != nil && !errors.Is(err, os.ErrProcessDone)
}

// Signal signals the process, and fails with os.ErrProcessDone if it has ended.
func (id ID) Signal(signal os.Signal) error {
	if id.PID <= 0 {
		return os.ErrProcessDone
	}
	process, err := os.FindProcess(id.PID) // This takes a pidfd, which the check below makes the right one.
	if err != nil {
		return err
	}
	defer func() { _ = process.Release() }()
	info, err := Lookup(id.PID)
	if err != nil {
		return err
	}
	if info.ID != id {
		return os.ErrProcessDone
	}
	return process.Signal(signal)
}

// Kill is Signal with SIGKILL, but waits for a process that is stuck, until ctx ends.
func (id ID) Kill(ctx context.Context) error {
	err := id.Signal(unix.SIGKILL)
	for errors.Is(err, ErrStuck) && wait.Sleep(ctx, pollInterval) {
		err = id.Signal(unix.SIGKILL)
	}
	return err
}

// Wait returns true once the process has ended, or false if ctx ends first.
func (id ID) Wait(ctx context.Context) bool {
	if fd, err := unix.PidfdOpen(id.PID, 0); err == nil {
		id.waitOn(ctx, fd)
	}
	for ctx.Err() == nil && id.Alive() {
		wait.Sleep(ctx, pollInterval)
	}
	return ctx.Err() == nil
}

// waitOn parks on a pidfd in Go's poller, so that a watched process costs no thread.
func (id ID) waitOn(ctx context.Context, fd int) {
	_ = unix.SetNonblock(fd, true) // If this or the rest fails, Wait polls.
	file := os.NewFile(uintptr(fd), "pidfd")
	defer func() { _ = file.Close() }()
	defer context.AfterFunc(ctx, func() { _ = file.SetReadDeadline(time.Now()) })()
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Read(func(uintptr) bool { return !id.Alive() })
	}
}
