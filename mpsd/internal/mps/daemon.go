package mps

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	launchTimeout = 10 * time.Second
	launchPoll    = 10 * time.Millisecond
	// openFiles is the least that NVIDIA asks for a server with many clients.
	openFiles = 16384
)

// multiUserFlags are the spellings of different drivers. None of them lists its own.
var multiUserFlags = []string{"-multiuser-server", "-M", "-m"}

var errDaemonExited = errors.New("the MPS control daemon exited")

// launch starts a daemon, and returns it with whether it serves several users.
func (p *Pool) launch(ctx context.Context, ctl control) (proc.ID, bool, error) {
	if err := p.prepare(p.host.Install); err != nil {
		return proc.ID{}, false, err
	}
	if p.MultiUser {
		for _, flag := range multiUserFlags {
			if daemon, err := p.launchWith(ctx, ctl, flag); !errors.Is(err, errDaemonExited) {
				return daemon, true, err
			}
		}
	}
	daemon, err := p.launchWith(ctx, ctl, "")
	if err == nil && p.MultiUser {
		p.log.Warn("this driver's MPS took no multi-user flag, so the pool serves one uid at a time")
	}
	return daemon, false, err
}

func (p *Pool) launchWith(ctx context.Context, ctl control, flag string) (proc.ID, error) {
	// A file, and not a pipe, so that the daemon can write to it after mpsd has gone.
	capLog(p.LogPath())
	output, err := os.OpenFile(p.LogPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return proc.ID{}, err
	}
	defer func() { _ = output.Close() }()
	mark := logSize(p.LogPath())

	cmd := exec.CommandContext(context.WithoutCancel(ctx), ctl.program, "-f")
	cmd.Env = ctl.withPipeDir(p.pipeDir()).env
	cmd.Env = append(cmd.Env, envDir+"="+p.Dir, envSharedShm+"="+strconv.FormatBool(p.SharedShm))
	if p.Tenant != nil {
		tenant, _ := json.Marshal(p.Tenant) // It has only numbers.
		cmd.Env = append(cmd.Env, envTenant+"="+string(tenant))
	}
	if flag != "" {
		cmd.Args, cmd.Env = append(cmd.Args, flag), append(cmd.Env, envMultiUser+"="+flag)
	} else if p.MultiUser {
		cmd.Env = append(cmd.Env, envMultiUser+"=refused")
	}
	cmd.Dir, cmd.Stdout, cmd.Stderr = "/", output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := p.startProcess(cmd); err != nil {
		return proc.ID{}, fmt.Errorf("start %s: %w", ctl.program, err)
	}
	info, err := proc.Find(cmd.Process.Pid)
	if err != nil {
		_ = cmd.Wait()
		return proc.ID{}, p.exited(mark)
	}
	_ = cmd.Process.Release() // killAll reaps it.
	if err := Detach(info.PID); err != nil {
		p.log.WithError(err).Warn("the MPS daemon may not outlive mpsd")
	}
	if err := p.awaitAnswer(ctx, ctl, info.ID, mark); err != nil {
		p.killAll(context.WithoutCancel(ctx), info.ID)
		return proc.ID{}, err
	}
	return info.ID, nil
}

func (p *Pool) exited(mark int64) error {
	return fmt.Errorf("%w at its start, saying %q", errDaemonExited, lastLine(readLog(p.LogPath(), mark)))
}

// startProcess gives the daemon the pools' tmpfs as /dev/shm, where the driver needs that.
func (p *Pool) startProcess(cmd *exec.Cmd) error {
	if !p.SharedShm {
		return cmd.Start()
	}
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread and its mounts end with this goroutine.
		if unix.Gettid() == unix.Getpid() {
			// Go parks the first thread instead of ending it, and it stands for the process in /proc.
			defer runtime.UnlockOSThread()
			started <- p.startProcess(cmd)
			return
		}
		err := unix.Unshare(unix.CLONE_NEWNS)
		if err == nil {
			err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")
		}
		if err == nil {
			err = unix.Mount(p.shmDir(), edits.ShmPath, "", unix.MS_BIND, "")
		}
		if err == nil {
			err = cmd.Start()
		}
		started <- err
	}()
	return <-started
}

// StartClient starts a command as a client of the pool.
func (p *Pool) StartClient(cmd *exec.Cmd) error {
	cmd.Env = append(cmd.Env, "LD_LIBRARY_PATH="+p.libraryDir(), edits.EnvPipeDirectory+"="+p.pipeDir())
	return p.startProcess(cmd)
}

func (p *Pool) awaitAnswer(ctx context.Context, ctl control, daemon proc.ID, mark int64) error {
	ctx, cancel := context.WithTimeout(ctx, launchTimeout)
	defer cancel()
	for wait.Sleep(ctx, launchPoll) {
		if !daemon.Alive() {
			return p.exited(mark)
		}
		if _, err := ctl.withPipeDir(p.pipeDir()).servers(ctx); err == nil {
			return p.setUp(ctx, ctl)
		}
	}
	return errTimeout
}

// setUp sets a new daemon's limits. It then takes the privileged socket out of tenants' reach, and gives mpsd both in a private folder.
func (p *Pool) setUp(ctx context.Context, ctl control) error {
	public := func(name string) string { return filepath.Join(p.pipeDir(), name) }
	private := func(name string) string { return filepath.Join(p.privateDir(), name) }
	if _, err := os.Lstat(public("control_privileged")); os.IsNotExist(err) {
		return nil // An earlier mpsd has done it.
	}
	if err := p.limit(ctx, ctl.withPipeDir(p.pipeDir())); err != nil {
		return err
	}
	_ = os.Remove(private("control"))
	if err := os.Link(public("control"), private("control")); err != nil {
		return err
	}
	return os.Rename(public("control_privileged"), private("control_privileged"))
}

// Detach frees a new process from what would end it along with mpsd.
func Detach(pid int) error {
	var limit unix.Rlimit
	if unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &limit) == nil && limit.Cur < openFiles {
		limit.Cur = min(openFiles, limit.Max)
		_ = unix.Prlimit(pid, unix.RLIMIT_NOFILE, &limit, nil) // With fewer, it serves fewer clients.
	}
	// A pod passes on a score that would make the daemon the first to go when memory is short.
	score := fmt.Sprintf("/proc/%d/oom_score_adj", pid)
	if os.WriteFile(score, []byte("-900"), 0) != nil {
		_ = os.WriteFile(score, []byte("0"), 0)
	}
	return joinCgroups(pid)
}
