package doctor

import (
	"cmp"
	"fmt"
	"slices"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/spelling"
)

// gpuFindings returns the problems of these kinds that mpsd has found on its GPUs.
func (f *facts) gpuFindings(kinds ...problem.Kind) (findings []*problem.Problem) {
	for _, gpu := range f.status.GPUs {
		for _, finding := range gpu.Findings {
			if slices.ContainsFunc(kinds, finding.Of) {
				findings = append(findings, f.about(gpu, finding))
			}
		}
	}
	return findings
}

func has(gpu api.GPUStatus, kinds ...problem.Kind) bool {
	return slices.ContainsFunc(gpu.Findings, func(finding *problem.Problem) bool { return slices.ContainsFunc(kinds, finding.Of) })
}

// about names the GPU in a finding. With no GPU left that takes shares, a warning is a failure.
func (f *facts) about(gpu api.GPUStatus, finding *problem.Problem) *problem.Problem {
	finding = finding.About(gpu.Name(gpu.Index))
	if !f.status.Ready && len(f.status.Pools) == 0 && !f.status.Drained {
		finding.Severity = problem.Failure
	}
	return finding
}

var unusableKinds = map[booking.UnusableCode]problem.Kind{
	booking.TooOld: problem.GPUTooOld, booking.NoMemoryFigure: problem.GPUNoMemoryFigure,
}

func checkGPUs(f *facts) outcome {
	if f.status == nil {
		return skipped(f.noStatus)
	}
	if f.status.Drained {
		drained := problem.GPUDrained.New("the whole node is drained")
		drained.Severity = problem.Failure
		return found(drained)
	}
	findings := f.gpuFindings(problem.GPULost, problem.DriverHung, problem.GPUUnmeasured, problem.GPUXid, problem.GPUNotReady)
	ours := 0
	for _, gpu := range f.status.GPUs {
		if gpu.UnusableCode == booking.NotSelected {
			continue
		}
		ours++
		switch {
		case gpu.Unusable != "":
			kind := cmp.Or(unusableKinds[gpu.UnusableCode], problem.GPUUnusable)
			findings = append(findings, f.about(gpu, kind.New("%s", gpu.Unusable)))
		case gpu.Draining:
			findings = append(findings, problem.GPUDrained.New("%s is drained", gpu.Name(gpu.Index)))
		case gpu.Ready && gpu.UsedMiB == nil && gpu.Clients+len(gpu.Outsiders) > 0:
			findings = append(findings, f.about(gpu, problem.ProcessMemoryUnknown.New("NVML does not say how much memory each process holds")))
		}
	}
	if ours == 0 {
		return found(problem.NoGPUSelected.New("`gpus` in the config leaves mpshare none of this node's GPUs"))
	}
	return verdict(findings, fmt.Sprintf("mpshare may use %d of %s", ours, spelling.Count(len(f.status.GPUs), "GPU")))
}

// held returns the GPUs that are in a pool. If there are none, it says why a check of them is skipped.
func (f *facts) held() (gpus []api.GPUStatus, skip outcome) {
	if f.status == nil {
		return nil, skipped(f.noStatus)
	}
	return slices.DeleteFunc(slices.Clone(f.status.GPUs), func(gpu api.GPUStatus) bool { return !gpu.Held }), skipped("no GPU is in a pool")
}

func checkServers(f *facts) outcome {
	gpus, skip := f.held()
	if len(gpus) == 0 {
		return skip
	}
	var findings []*problem.Problem
	for _, pool := range f.status.Pools {
		broken := slices.ContainsFunc(gpus, func(gpu api.GPUStatus) bool {
			return gpu.Pool == pool.Name && has(gpu, problem.GPULost, problem.DriverHung, problem.GPUXid)
		})
		switch {
		case pool.Ready && !awaitsServer(pool):
		case broken:
			skip = skipped("until the gpus check passes")
			gpus = nil
		case awaitsServer(pool):
			findings = append(findings, problem.MPSServerStuck.New("pool %s: no server has started", pool.Name))
		default:
			// An earlier release's mpsd gives no code.
			findings = append(findings, cmp.Or(pool.Fault, problem.MPSNotReady.New("%s", pool.Problem)).About("pool "+pool.Name))
		}
	}
	if len(findings) == 0 && gpus == nil {
		return skip
	}
	summary := "a server has started in " + spelling.Count(len(f.status.Pools), "pool")
	if f.mpsdErr != nil {
		summary += ", in a trial"
	}
	return verdict(findings, summary)
}

func checkComputeMode(f *facts) outcome {
	gpus, skip := f.held()
	gpus = slices.DeleteFunc(gpus, func(gpu api.GPUStatus) bool {
		return gpu.IsMIG() || has(gpu, problem.GPULost, problem.DriverHung)
	})
	switch {
	case f.mpsdErr != nil:
		return skipped("only a running mpsd sets it")
	case !f.config.ExclusiveMode:
		return skipped("exclusiveMode is false, so CUDA can bypass MPS")
	case len(f.status.Pools) == 0:
		return skip
	case len(gpus) == 0:
		return skipped("no whole card is in a pool")
	}
	findings := f.gpuFindings(problem.ComputeMode, problem.ComputeModeReset)
	exclusive := slices.DeleteFunc(slices.Clone(gpus), func(gpu api.GPUStatus) bool { return !gpu.Exclusive })
	summary := "EXCLUSIVE_PROCESS on " + spelling.Count(len(exclusive), "GPU")
	if lifted := len(gpus) - len(exclusive); lifted > 0 {
		summary += fmt.Sprintf(", and lifted on %d for shares that have their own servers", lifted)
	}
	return verdict(findings, summary)
}
