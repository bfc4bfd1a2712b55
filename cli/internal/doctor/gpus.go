package doctor

import (
	"fmt"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/spelling"
)

// closedBy returns the problem that keeps shares off a GPU, unless that is its pool's, a drain or the driver.
func (f *facts) closedBy(gpu api.GPUStatus) (problem, bool) {
	_, driverDown := f.driverProblem()
	byPool := slices.ContainsFunc(f.status.Pools, func(pool api.PoolStatus) bool { return pool.Problem == gpu.Problem })
	if gpu.Ready || gpu.Unusable != "" || gpu.Draining || driverDown || byPool {
		return problem{}, false
	}
	return recognise(closedProblems, gpu.Problem), true
}

// closedFindings returns a finding for each GPU that one of these problems closes.
func (f *facts) closedFindings(problems ...problem) (findings []Finding) {
	for _, gpu := range f.status.GPUs {
		if p, closed := f.closedBy(gpu); closed && slices.Contains(problems, p) {
			finding := p.told(gpu.Problem)
			if p == gpuBusy { // What mpsd adds is no remedy.
				finding.Remedy = p.remedy
			}
			findings = append(findings, f.about(gpu, finding))
		}
	}
	return findings
}

// about names the GPU in a finding that keeps shares off it. With no GPU left that takes them, a warning is a failure.
func (f *facts) about(gpu api.GPUStatus, finding Finding) Finding {
	finding.Cause = gpu.Name(gpu.Index) + ": " + finding.Cause
	if !f.status.Ready && len(f.status.Pools) == 0 && !f.status.Drained {
		finding.Severity = Failure
	}
	return finding
}

func checkGPUs(f *facts) outcome {
	if f.status == nil {
		return skipped(f.noStatus)
	}
	if f.status.Drained {
		return found(gpuDrained.because("the whole node is drained"))
	}
	findings := f.closedFindings(gpuLost, gpuXid, gpuClosed)
	ours := 0
	for _, gpu := range f.status.GPUs {
		if gpu.UnusableCode == booking.NotSelected {
			continue
		}
		ours++
		switch {
		case gpu.Unusable != "":
			findings = append(findings, f.about(gpu, recognise(unusableProblems, gpu.Unusable).told(gpu.Unusable)))
		case gpu.Draining:
			findings = append(findings, gpuDrained.because("%s is drained", gpu.Name(gpu.Index)))
		case gpu.Ready && gpu.UsedMiB == nil && gpu.Clients+len(gpu.Outsiders) > 0:
			findings = append(findings, useUnknown.because("%s: NVML does not say how much memory each process holds", gpu.Name(gpu.Index)))
		}
	}
	if ours == 0 {
		return found(noneSelected.because("`gpus` in the config leaves mpshare none of this node's GPUs"))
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
	var findings []Finding
	for _, pool := range f.status.Pools {
		broken := slices.ContainsFunc(gpus, func(gpu api.GPUStatus) bool {
			p, _ := f.closedBy(gpu)
			return gpu.Pool == pool.Name && (p == gpuLost || p == gpuXid)
		})
		switch {
		case pool.Ready && !awaitsServer(pool):
		case broken:
			skip = skipped("until the gpus check passes")
			gpus = nil
		case awaitsServer(pool):
			findings = append(findings, serverStuck.because("pool %s: no server has started", pool.Name))
		default:
			findings = append(findings, recognise(poolProblems, pool.Problem).told("pool "+pool.Name+": "+pool.Problem))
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
		p, _ := f.closedBy(gpu)
		return gpu.IsMIG() || p == gpuLost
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
	var findings []Finding
	for _, gpu := range gpus {
		if !gpu.Exclusive {
			findings = append(findings, modeNotSet.because(
				"%s refused EXCLUSIVE_PROCESS, so CUDA can bypass MPS and its limits there", gpu.Name(gpu.Index)))
		}
	}
	return verdict(findings, "EXCLUSIVE_PROCESS on "+spelling.Count(len(gpus), "GPU"))
}

func checkCDI(f *facts) outcome {
	gpus, skip := f.held()
	if len(gpus) == 0 {
		return skip
	}
	var kinds []string
	for _, gpu := range gpus {
		if kind, _, named := strings.Cut(gpu.CDIName, "="); named && !slices.Contains(kinds, kind) {
			kinds = append(kinds, kind)
		}
	}
	findings := f.closedFindings(cdiMissing)
	if len(kinds)+len(findings) == 0 {
		return skipped("no GPU takes shares")
	}
	return verdict(findings, "GPUs are named by "+strings.Join(kinds, " and "))
}
