package doctor

import (
	"path/filepath"
	"time"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/size"
)

const (
	// draSocket is where NVIDIA's DRA driver registers with kubelet.
	draSocket = "/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock"
	// noteworthy leaves out the few MiB that an idle display server holds on every GPU.
	noteworthy size.MiB = 128
)

// checkRivals looks for other software that claims mpshare's GPUs.
func checkRivals(f *facts) outcome {
	var findings []Finding
	summary := "nothing else claims mpshare's GPUs"
	if f.config.GPUs.IsSet() { // The operator has divided them.
		if f.devicePlugin != "" {
			summary = "NVIDIA's device plugin runs too, and `gpus` says which are mpshare's"
		}
	} else {
		if f.devicePlugin != "" {
			findings = append(findings, devicePluginClash.because("NVIDIA's device plugin is running (%s), so mpsd takes no GPU", f.devicePlugin))
		}
		if f.nvidiaDRA {
			findings = append(findings, otherDRADriver.because("NVIDIA's DRA driver is running (%s), and can hand out the same GPUs", draSocket))
		}
		for _, pid := range f.otherMPS {
			findings = append(findings, otherMPS.because("process %d is an MPS control daemon that mpsd did not start", pid))
		}
	}
	if f.status == nil {
		return verdict(findings, "no other GPU plugin or MPS daemon is in the way")
	}
	findings = append(findings, f.closedFindings(gpuBusy)...)
	for _, gpu := range f.status.GPUs {
		for _, p := range gpu.Outsiders {
			if gpu.Ready && p.UsedMiB != nil && *p.UsedMiB >= noteworthy {
				findings = append(findings, outsideMemory.because(
					"%s: process %d (%q) is in no share and holds %s", gpu.Name(gpu.Index), p.PID, p.Name, *p.UsedMiB))
			}
		}
	}
	return verdict(findings, summary)
}

// mpsDaemons lists the MPS control daemons of any user or container: mpsd's, and the others.
func mpsDaemons(processes []proc.Info) (ours, others []int) {
	for _, p := range processes {
		if p.Name != driver.ControlProgram[:keptOfName] || filepath.Base(programOf(p.PID)) != driver.ControlProgram {
			continue
		}
		if env, err := proc.Environ(p.PID); env[driver.PoolVariable] != "" {
			ours = append(ours, p.PID)
		} else if err == nil && p.Age() > time.Second { // The same program also sends commands, in a moment.
			others = append(others, p.PID)
		}
	}
	return ours, others
}
