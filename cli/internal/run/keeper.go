package run

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/proc"
)

// Keep is the keeper's main function. descriptor is the number of its socket to the launcher.
func Keep(descriptor string) error { return keep(descriptor, mountGrant) }

func keep(descriptor string, mount func([]*cdi.Mount) error) error {
	fd, err := strconv.Atoi(descriptor)
	if err != nil {
		return fmt.Errorf("%s is for `mpshare run` alone", KeeperCommand)
	}
	unix.CloseOnExec(fd)
	_ = os.WriteFile("/proc/self/comm", []byte("mpshare-keeper"), 0) // In place of "exe", for ps.
	launcher, _ := proc.Find(os.Getppid())                           // If it has gone, so has the socket.
	conn := os.NewFile(uintptr(fd), "launcher")
	in, out := gob.NewDecoder(conn), gob.NewEncoder(conn)
	received := catchSignals()
	var j job
	if err := in.Decode(&j); err != nil {
		return nil //nolint:nilerr // The launcher has given up, and says why.
	}

	runtime.LockOSThread() // Pdeathsig follows the thread.
	if err := errors.Join(unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), mount(j.Mounts)); err != nil {
		return out.Encode(event{SetupError: err.Error()})
	}
	for len(received) > 0 { // The command was not there to get these, so the launcher's copies must pass.
		<-received
	}
	pid, err := syscall.ForkExec(j.Path, j.Args, &syscall.ProcAttr{
		Env: j.Env, Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Credential: &j.User, Pdeathsig: syscall.SIGKILL},
	})
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return out.Encode(event{ExecError: errno})
	} else if err != nil {
		return err
	}
	command, _ := proc.Find(pid) // One that has already ended gets no signals.
	go relay(commandProcess{command.ID}, received, forwardedSignals(in))
	reap(pid, launcher.ID, out)
	return nil
}

// forwardedSignals returns the signals that the launcher passes on. It is closed when the launcher has gone.
func forwardedSignals(in *gob.Decoder) <-chan syscall.Signal {
	forwarded := make(chan syscall.Signal)
	go func() {
		defer close(forwarded)
		for {
			var sig syscall.Signal
			if err := in.Decode(&sig); err != nil {
				return
			}
			forwarded <- sig
		}
	}()
	return forwarded
}

// commandProcess is the keeper's child.
type commandProcess struct{ proc.ID }

func (commandProcess) signalOrphans(sig syscall.Signal) {
	for _, orphan := range children() {
		_ = orphan.Signal(sig)
	}
}

func (c commandProcess) inKeepersGroup() bool {
	group, _ := unix.Getpgid(c.PID)
	return group == unix.Getpgrp()
}

// reap tells the launcher what becomes of the command, and returns when no descendant is left.
func reap(command int, launcher proc.ID, out *gob.Encoder) {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WUNTRACED|syscall.WCONTINUED, nil)
		if errors.Is(err, syscall.ECHILD) {
			return
		} else if pid != command {
			continue
		}
		// A launcher that has gone can't be told, and needn't be.
		if status.Stopped() {
			_ = out.Encode(event{Status: status})
			continue
		}
		if !status.Continued() {
			command = 0
			hasOrphans := len(children()) > 0
			if hasOrphans {
				detach()
			}
			_ = out.Encode(event{Status: status, HasOrphans: hasOrphans})
		}
		if isStopped(launcher.PID) {
			_ = launcher.Signal(syscall.SIGCONT)
		}
	}
}

func isStopped(pid int) bool {
	p, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	stat, _ := p.Stat()
	return stat.State == "T"
}

func children() []proc.Info {
	all, _ := proc.All() // With no list there is no one to signal or to stay for.
	return slices.DeleteFunc(all, func(p proc.Info) bool { return p.Parent != os.Getpid() })
}

// detach lets go of the terminal, pipes and folder, as a daemon that the command left has.
func detach() {
	_, _ = unix.Setsid() // Whatever fails here only makes the caller wait for the daemon.
	_ = os.Chdir("/")
	if null, err := unix.Open(os.DevNull, unix.O_RDWR, 0); err == nil {
		for fd := range 3 {
			_ = unix.Dup3(null, fd, 0)
		}
	}
}
