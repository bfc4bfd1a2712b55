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

// job is the launcher's first message to the keeper. Signals follow it.
// Messages are in gob, as arguments and variables need not be UTF-8.
type job struct {
	Path      string
	Args, Env []string
	User      syscall.Credential
	Mounts    []*cdi.Mount
}

// event is the keeper's message to the launcher: the command has stopped, ended or failed to start.
type event struct {
	Status syscall.WaitStatus
	// HasOrphans means that the command left processes, for which the keeper stays.
	HasOrphans bool
	// SetupError or ExecError says why the command did not start.
	SetupError string
	ExecError  syscall.Errno
}

// keeper is the launcher's handle on the keeper.
type keeper struct {
	process *os.Process
	conn    *os.File
}

// startKeeper starts this program again, as the keeper, in the new namespaces that cloneFlags name.
func startKeeper(cloneFlags uintptr) (*keeper, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, fmt.Errorf("make a socket pair: %w", err)
	}
	// The keeper's end keeps its number, as 3 and up may be the caller's, meant for the command.
	unix.CloseOnExec(ends[0])
	defer func() { _ = unix.Close(ends[1]) }()
	conn := os.NewFile(uintptr(ends[0]), "keeper")
	process, err := os.StartProcess("/proc/self/exe", []string{os.Args[0], KeeperCommand, strconv.Itoa(ends[1])}, &os.ProcAttr{
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr},
		Sys:   &syscall.SysProcAttr{Cloneflags: cloneFlags},
	})
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("make a mount namespace for the command, which takes CAP_SYS_ADMIN: %w", err)
	}
	return &keeper{process, conn}, nil
}

// close ends a keeper that has no command, and waits for it.
func (k *keeper) close() {
	_ = k.conn.Close()
	_, _ = k.process.Wait() // Its status says nothing.
}

// run has the keeper start the job, and mirrors the command until it has ended.
func (k *keeper) run(j job, signals <-chan os.Signal) (int, error) {
	out, in := gob.NewEncoder(k.conn), gob.NewDecoder(k.conn)
	_ = out.Encode(j) // Here and below: a keeper that has gone shows in the next read.
	go func() {
		for sig := range signals {
			_ = out.Encode(sig.(syscall.Signal))
		}
	}()
	for {
		var e event
		if err := in.Decode(&e); err != nil {
			return k.exitAsKeeper()
		}
		if e.Status.Stopped() {
			raise(e.Status.StopSignal())
			continue
		}
		if !e.HasOrphans {
			k.close() // So that the share is free for the caller's next command.
		}
		switch {
		case e.SetupError != "":
			return StatusFailed, errors.New(e.SetupError)
		case e.ExecError != 0:
			return execFailure(j.Args[0], e.ExecError)
		case e.Status.Signaled():
			return exitBySignal(e.Status.Signal()), nil
		}
		return e.Status.ExitStatus(), nil
	}
}

// exitAsKeeper is for a keeper that died, and ends as it did. The kernel has killed the command with it.
func (k *keeper) exitAsKeeper() (int, error) {
	state, err := k.process.Wait()
	if err != nil {
		return StatusFailed, err
	}
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return exitBySignal(status.Signal()), nil
	}
	return StatusFailed, fmt.Errorf("the process that kept the share ended: %s", state)
}
