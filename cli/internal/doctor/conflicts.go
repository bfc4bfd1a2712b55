package doctor

import (
	"path/filepath"
	"time"

	"mpshare.dev/mpshare/cli/internal/hostproc"
	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/size"
)

const (
	// draSocket is where NVIDIA's DRA driver registers with kubelet.
	draSocket = "/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock"
	// minOutsiderMemory leaves out the few MiB that an idle display server holds on every GPU.
	minOutsiderMemory size.MiB = 128
)

// checkConflicts looks for other software that claims mpshare's GPUs.
func checkConflicts(f *facts) outcome {
	var findings []*problem.Problem
	summary := "nothing else claims mpshare's GPUs"
	if f.devicePlugin != "" {
		summary = "NVIDIA's device plugin runs too, and `gpus` says which are mpshare's"
	}
	if !f.config.GPUs.IsSet() { // Otherwise the operator has divided them.
		if f.devicePlugin != "" {
			findings = append(findings,
				problem.DevicePluginClash.New("NVIDIA's device plugin is running (%s), so mpsd takes no GPU", f.devicePlugin))
		}
		if f.nvidiaDRA {
			findings = append(findings,
				problem.OtherDRADriver.New("NVIDIA's DRA driver is running (%s), and can hand out the same GPUs", draSocket))
		}
		for _, pid := range f.otherMPS {
			findings = append(findings, problem.OtherMPSDaemon.New("process %d is an MPS control daemon that mpsd did not start", pid))
		}
	}
	if f.status == nil {
		return verdict(findings, "no other GPU plugin or MPS daemon is in the way")
	}
	findings = append(findings, f.gpuFindings(problem.GPUInUse)...)
	for _, gpu := range f.status.GPUs {
		for _, p := range gpu.Outsiders {
			if gpu.Ready && p.UsedMiB != nil && *p.UsedMiB >= minOutsiderMemory {
				findings = append(findings, problem.OutsideProcess.New(
					"%s: process %d (%q) is in no share and holds %s", gpu.Name(gpu.Index), p.PID, p.Name, *p.UsedMiB))
			}
		}
	}
	return verdict(findings, summary)
}

// otherMPSDaemons lists the MPS control daemons, of any user or container, that no mpsd started.
func otherMPSDaemons(processes []proc.Info) (pids []int) {
	for _, p := range processes {
		if p.Name != driver.ControlProgram[:maxCommLength] || filepath.Base(hostproc.Program(p.PID)) != driver.ControlProgram {
			continue
		}
		// The same program also sends commands, in a moment.
		if env, err := proc.Environ(p.PID); err == nil && env[driver.PoolVariable] == "" && p.Age() > time.Second {
			pids = append(pids, p.PID)
		}
	}
	return pids
}
