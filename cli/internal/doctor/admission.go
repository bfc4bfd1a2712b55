package doctor

import (
	"cmp"
	"path/filepath"
	"slices"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/cli/internal/hostproc"
	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/problem"
)

// checkAdmission runs once all else has passed, so that a node on which no share can start never passes.
func checkAdmission(f *facts) outcome {
	if f.mpsdErr != nil {
		return skipped("mpsd is down")
	}
	fits := func(gpu api.GPUStatus) bool { return gpu.Ready && gpu.Usable >= max(f.config.MinMemory, 1) }
	switch {
	case !f.status.Ready:
		return found(problem.NodeNotReady.New("a share would get the refusal %q", f.status.Problem))
	case !slices.ContainsFunc(f.status.GPUs, fits):
		return found(problem.ConfigNoRoom.New("no GPU has minMemory (%s) left after reserveMemory (%s)", f.config.MinMemory, f.config.ReserveMemory))
	}
	return verdict(append(checkStateDir(hostproc.Root(f.mpsdPID)+f.stateDir()), f.suspended()...), "a share that fits can start")
}

// stateDir is mpsd's own name for its state directory.
func (f *facts) stateDir() string {
	return cmp.Or(hostproc.Flag(f.mpsdPID, "state-dir"), filepath.Dir(f.Socket))
}

func checkStateDir(dir string) []*problem.Problem {
	var fs unix.Statfs_t
	switch err := unix.Statfs(dir, &fs); {
	case err != nil:
		return []*problem.Problem{problem.StateUnwritable.New("%s can't be read: %v", dir, err)}
	case fs.Flags&unix.ST_RDONLY != 0:
		return []*problem.Problem{problem.StateUnwritable.New("%s is read-only, so no new share is booked", dir)}
	case fs.Blocks > 0 && fs.Bfree == 0, fs.Files > 0 && fs.Ffree == 0:
		return []*problem.Problem{problem.StateUnwritable.New("%s is full, so no new share is booked", dir)}
	}
	return nil
}

// suspended finds the daemons that a signal or a debugger has stopped. Their connections stay open.
func (f *facts) suspended() (findings []*problem.Problem) {
	for _, p := range f.named("containerd", pluginProgram, driver.ControlProgram) {
		process, err := procfs.NewProc(p.PID)
		if err != nil {
			continue
		}
		if stat, err := process.Stat(); err == nil && stat.State == "T" {
			findings = append(findings, problem.ProcessSuspended.New("process %d (%q) is suspended", p.PID, p.Name).
				WithRemedy("run `kill -CONT %d`", p.PID))
		}
	}
	return findings
}
