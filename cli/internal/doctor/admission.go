package doctor

import (
	"slices"

	"github.com/prometheus/procfs"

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
		return found(problem.ConfigNoRoom.New("no GPU has minMemory (%s) left after reserveMemory (%s)",
			f.config.MinMemory, f.config.ReserveMemory))
	}
	return verdict(f.suspended(), "a share that fits can start")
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
