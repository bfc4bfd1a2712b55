package main

import (
	"os/exec"
	"syscall"
	"time"
)

// process is a child that is being waited for.
type process struct {
	*exec.Cmd
	ended chan struct{}
}

func start(cmd *exec.Cmd) (process, error) {
	p := process{cmd, make(chan struct{})}
	if err := cmd.Start(); err != nil {
		return p, err
	}
	go func() {
		_ = cmd.Wait() // ProcessState has the outcome.
		close(p.ended)
	}()
	return p, nil
}

func (p process) alive() bool {
	select {
	case <-p.ended:
		return false
	default:
		return true
	}
}

func (p process) signal(s syscall.Signal) { _ = p.Process.Signal(s) } // It may have ended.

// endsWithin reports whether the process has ended by then.
func (p process) endsWithin(d time.Duration) bool {
	select {
	case <-p.ended:
		return true
	case <-time.After(d):
		return false
	}
}

// reap waits for a process that has been told to end, and kills it if it doesn't.
func (p process) reap() {
	if !p.endsWithin(waitTimeout) {
		p.signal(syscall.SIGKILL)
		p.endsWithin(waitTimeout)
	}
}

// startLogged starts a daemon whose output goes to a file of the report.
func (m *machine) startLogged(cmd *exec.Cmd, name string) (process, error) {
	log, err := m.report.openLog(name)
	if err != nil {
		return process{}, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	return start(cmd)
}
