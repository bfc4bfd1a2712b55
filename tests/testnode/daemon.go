package main

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	// daemonTemp keeps the daemons' sockets and scratch files out of the host's /tmp.
	daemonTemp = workDir + "/tmp"

	restartDelay = 100 * time.Millisecond
	// startTimeout is long because many nodes may be starting on a few cores.
	startTimeout = 3 * time.Minute
)

// daemon is a program that the node keeps running. Its output goes to /var/log/NAME.log,
// and /run/NAME.pid exists while it runs. It is not started again while /run/NAME.down exists.
type daemon struct {
	name string
	args []string
	env  []string // nil is the node's own
}

func logFile(name string) string { return "/var/log/" + name + ".log" }

func (d daemon) start() error {
	log, err := os.OpenFile(logFile(d.name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	if _, err := exec.LookPath(d.name); err != nil {
		return err
	}
	if d.env == nil {
		d.env = append(os.Environ(), "TMPDIR="+daemonTemp, "HOME="+workDir)
	}
	go func() {
		for ; ; time.Sleep(restartDelay) {
			if _, err := os.Stat("/run/" + d.name + ".down"); err != nil {
				fmt.Fprintf(log, "testnode: %s ended: %v\n", d.name, d.run(log))
			}
		}
	}()
	return nil
}

func (d daemon) run(log *os.File) error {
	cmd := exec.Command(d.name, d.args...)
	cmd.Env, cmd.Dir, cmd.Stdout, cmd.Stderr = d.env, "/", log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // Ctrl-C is for the command.
	if err := cmd.Start(); err != nil {
		return err
	}
	pidFile := "/run/" + d.name + ".pid"
	defer os.Remove(pidFile)
	if err := writeFile(pidFile+".new", strconv.Itoa(cmd.Process.Pid)+"\n"); err == nil {
		_ = os.Rename(pidFile+".new", pidFile)
	}
	if err := cmd.Wait(); err != nil {
		return err
	}
	return fmt.Errorf("%s", cmd.ProcessState)
}

// await is a step that waits for ready, and shows the daemons' logs if it gives up.
// It gives up early on a daemon that keeps dying.
func await(ready func() error, daemons ...string) func() error {
	return func() error {
		var last error
		_ = poll(startTimeout, func() error {
			last = ready()
			if last != nil && keepsDying(daemons) {
				return nil
			}
			return last
		})
		if last == nil {
			return nil
		}
		var tails strings.Builder
		for _, name := range daemons {
			log, _ := os.ReadFile(logFile(name))
			lines := strings.SplitAfter(string(log), "\n")
			fmt.Fprintf(&tails, "\nThe end of %s:\n%s", logFile(name), strings.Join(lines[max(0, len(lines)-15):], ""))
		}
		return fmt.Errorf("%s did not come up: %w%s", strings.Join(daemons, " or "), last, &tails)
	}
}

func keepsDying(daemons []string) bool {
	for _, name := range daemons {
		if log, _ := os.ReadFile(logFile(name)); strings.Count(string(log), "testnode: "+name+" ended") >= 5 {
			return true
		}
	}
	return false
}
