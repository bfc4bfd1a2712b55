package run

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/proc"
)

// Keep is the keeper's whole life. descriptor is its line to the front.
func Keep(descriptor string) error {
	fd, err := strconv.Atoi(descriptor)
	if err != nil {
		return fmt.Errorf("%s is for `mpshare run` alone", KeeperCommand)
	}
	unix.CloseOnExec(fd)
	_ = os.WriteFile("/proc/self/comm", []byte("mpshare-keeper"), 0) // In place of "exe", for ps.
	front, _ := proc.Find(os.Getppid())                              // If it has gone, so has the line.
	line := os.NewFile(uintptr(fd), "front")
	in, out := gob.NewDecoder(line), gob.NewEncoder(line)
	own := catchSignals()
	var j job
	if in.Decode(&j) != nil {
		return nil //nolint:nilerr // The front has given up, and says why.
	}

	runtime.LockOSThread() // Pdeathsig follows the thread.
	if err := errors.Join(unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), mount(j.Mounts)); err != nil {
		return out.Encode(news{SetupError: err.Error()})
	}
	for len(own) > 0 { // The command was not there to get these, so the front's copies must pass.
		<-own
	}
	pid, err := syscall.ForkExec(j.Path, j.Args, &syscall.ProcAttr{
		Env: j.Env, Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Credential: &j.User, Pdeathsig: syscall.SIGKILL},
	})
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return out.Encode(news{ExecError: errno})
	} else if err != nil {
		return err
	}
	command, _ := proc.Find(pid) // One that has already ended gets no signals.
	go relay(command.ID, own, receiveSignals(in))
	reap(pid, front.ID, out)
	return nil
}

// mount delivers the grant's mounts in the keeper's namespace, which the host's later mounts still reach.
func mount(mounts []*cdi.Mount) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("keep the share's mounts from the host: %w", err)
	}
	const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	err := os.MkdirAll(edits.PipeRoot, 0o755)
	if err == nil {
		err = unix.Mount("mpshare", edits.PipeRoot, "tmpfs", inert, "mode=755")
	}
	if err != nil {
		return fmt.Errorf("mount %s: %w", edits.PipeRoot, err)
	}
	for _, m := range mounts {
		flags := uintptr(unix.MS_REMOUNT | unix.MS_BIND | inert)
		if slices.Contains(m.Options, "ro") {
			flags |= unix.MS_RDONLY
		}
		if filepath.Dir(m.ContainerPath) == edits.PipeRoot {
			err = os.Mkdir(m.ContainerPath, 0o755)
		}
		if err == nil {
			err = unix.Mount(m.HostPath, m.ContainerPath, "", unix.MS_BIND, "")
		}
		if err == nil {
			err = unix.Mount("", m.ContainerPath, "", flags, "")
		}
		if err != nil {
			return fmt.Errorf("mount %s at %s: %w", m.HostPath, m.ContainerPath, err)
		}
	}
	return nil
}

// reap tells the front what becomes of the command, and returns when no descendant is left.
func reap(command int, front proc.ID, out *gob.Encoder) {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WUNTRACED|syscall.WCONTINUED, nil)
		if errors.Is(err, syscall.ECHILD) {
			return
		} else if pid != command {
			continue
		}
		// A front that has gone can't be told, and needn't be.
		if status.Stopped() {
			_ = out.Encode(news{Status: status})
			continue
		}
		if !status.Continued() {
			command = 0
			staying := len(children()) > 0
			if staying {
				leaveCaller()
			}
			_ = out.Encode(news{Status: status, Staying: staying})
		}
		if isStopped(front.PID) {
			_ = front.Signal(syscall.SIGCONT)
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

// leaveCaller lets go of the terminal, pipes and folder, as a daemon that the command left has.
func leaveCaller() {
	_, _ = unix.Setsid() // Whatever fails here only makes the caller wait for the daemon.
	_ = os.Chdir("/")
	if null, err := unix.Open(os.DevNull, unix.O_RDWR, 0); err == nil {
		for fd := range 3 {
			_ = unix.Dup3(null, fd, 0)
		}
	}
}
