package run

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
	cdi "tags.cncf.io/container-device-interface/specs-go"
)

// KeeperCommand is the subcommand that must call Keep with its one argument.
const KeeperCommand = "run-keeper"

// job is the front's first message to the keeper. Signals follow it.
// Messages are in gob, as arguments and variables need not be UTF-8.
type job struct {
	Path      string
	Args, Env []string
	User      syscall.Credential
	Mounts    []*cdi.Mount
}

// news is the keeper's message to the front: the command has stopped, ended or failed to start.
type news struct {
	Status syscall.WaitStatus
	// Staying means that the command left processes, for which the keeper stays.
	Staying bool
	// SetupError or ExecError says why the command did not start.
	SetupError string
	ExecError  syscall.Errno
}

// keeper is the front's handle on the keeper.
type keeper struct {
	process *os.Process
	line    *os.File
}

func startKeeper() (*keeper, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, fmt.Errorf("make a socket pair: %w", err)
	}
	// The keeper's end keeps its number, as 3 and up may be the caller's, meant for the command.
	unix.CloseOnExec(ends[0])
	defer func() { _ = unix.Close(ends[1]) }()
	line := os.NewFile(uintptr(ends[0]), "keeper")
	process, err := os.StartProcess("/proc/self/exe", []string{os.Args[0], KeeperCommand, strconv.Itoa(ends[1])}, &os.ProcAttr{
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr},
		Sys:   &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS},
	})
	if err != nil {
		_ = line.Close()
		return nil, fmt.Errorf("make a mount namespace for the command, which takes CAP_SYS_ADMIN: %w", err)
	}
	return &keeper{process, line}, nil
}

// dismiss ends a keeper that has no command, and waits for it.
func (k *keeper) dismiss() {
	_ = k.line.Close()
	_, _ = k.process.Wait() // Its status says nothing.
}

// run has the keeper start the job, and mirrors the command until it has ended.
func (k *keeper) run(j job, signals <-chan os.Signal) (int, error) {
	out, in := gob.NewEncoder(k.line), gob.NewDecoder(k.line)
	_ = out.Encode(j) // Here and below: a keeper that has gone shows in the next read.
	go func() {
		for sig := range signals {
			_ = out.Encode(sig.(syscall.Signal))
		}
	}()
	for {
		var n news
		if err := in.Decode(&n); err != nil {
			return k.lost()
		}
		if n.Status.Stopped() {
			raise(n.Status.StopSignal())
			continue
		}
		if !n.Staying {
			k.dismiss() // So that the share is free for the caller's next command.
		}
		switch {
		case n.SetupError != "":
			return StatusFailed, errors.New(n.SetupError)
		case n.ExecError != 0:
			return notRunnable(j.Args[0], n.ExecError)
		case n.Status.Signaled():
			return dieOf(n.Status.Signal()), nil
		}
		return n.Status.ExitStatus(), nil
	}
}

// lost ends as the keeper did. The kernel has killed the command with it.
func (k *keeper) lost() (int, error) {
	state, err := k.process.Wait()
	if err != nil {
		return StatusFailed, err
	}
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return dieOf(status.Signal()), nil
	}
	return StatusFailed, fmt.Errorf("the process that kept the share ended: %s", state)
}
