package doctor

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"mpshare.dev/mpshare/cli/internal/hostproc"
	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/spelling"
	"mpshare.dev/mpshare/internal/version"
)

const (
	mpsdProgram   = "mpsd"
	pluginProgram = "mpshare-nri"
	// runCDIDir is where mpsd writes its specs, unless told otherwise.
	runCDIDir = "/run/cdi"
)

func checkConfig(f *facts) outcome {
	if f.mpsdErr == nil && slices.ContainsFunc(f.status.Findings, isConfigInvalid) && f.configErr == nil {
		return found(problem.ConfigInvalid.New("mpsd found its config broken when it started").WithRemedy("restart mpsd"))
	}
	if f.configErr != nil {
		return found(problem.ConfigInvalid.New("%s", strings.TrimPrefix(f.configErr.Error(), "config: ")))
	}
	var findings []*problem.Problem
	if f.status != nil && len(f.status.GPUs) > 0 {
		for _, entry := range f.config.GPUs.Unmatched(f.status.Node()) {
			findings = append(findings, problem.ConfigUnmatched.New("%s in `gpus` matches no GPU", spelling.Quote(entry)))
		}
	}
	if !exists(f.ConfigFile) {
		return verdict(findings, "there is no "+f.ConfigFile+", so the defaults apply")
	}
	return verdict(findings, f.ConfigFile)
}

func isConfigInvalid(p *problem.Problem) bool { return p.Of(problem.ConfigInvalid) }

func checkMPSD(f *facts) outcome {
	switch {
	case f.mpsdErr == nil:
	case !api.IsUnreachable(f.mpsdErr):
		return found(problem.MPSDSilent.New("%s", refusal.From(f.mpsdErr).Detail))
	case f.configErr != nil && f.mpsdPID == 0:
		return skipped("until the config check passes")
	case f.mpsdPID != 0 || f.runs(mpsdProgram):
		return found(problem.MPSDSilent.New("mpsd is running, but does not answer on %s", f.Socket))
	default:
		return found(problem.MPSDDown.New("mpsd is not running, so every request is refused"))
	}
	if f.mpsdPID != 0 {
		gate := filepath.Join(cmp.Or(hostproc.Flag(f.mpsdPID, "hook-dir"), filepath.Dir(hostproc.Program(f.mpsdPID))), edits.GateProgram)
		if !filepath.IsAbs(gate) {
			cwd, _ := os.Readlink(fmt.Sprintf("/proc/%d/cwd", f.mpsdPID))
			gate = filepath.Join("/", cwd, gate)
		}
		// Running it also finds a file that is damaged, or on a file system that is mounted noexec.
		if err := exec.Command(hostproc.Root(f.mpsdPID)+gate, "--version").Run(); err != nil {
			return found(problem.GateMissing.New("%s is missing or can't be run (%v), so no container can be given a share", gate, err))
		}
	}
	summary := fmt.Sprintf("version %s, with %s", f.status.Version, spelling.Count(len(f.status.Shares), "share"))
	if f.status.Version != version.Version {
		summary += "; this CLI is " + version.Version
	}
	inOtherCheck := func(p *problem.Problem) bool { return isConfigInvalid(p) || isAboutNeighbours(p) }
	return verdict(slices.DeleteFunc(slices.Clone(f.status.Findings), inOtherCheck), summary)
}

// checkPIDNamespace takes the runtime's namespace for the host's, as a node can itself be a container.
func checkPIDNamespace(f *facts) outcome {
	switch {
	case f.mpsdErr != nil && f.mpsdPID == 0:
		return skipped("mpsd is down")
	case f.mpsdPID == 0:
		return skipped("doctor can't see mpsd's process; run it on the host")
	case !proc.SharesNamespace(f.mpsdPID, "pid"),
		f.mpsdErr == nil && f.status.Plugin.Connected && !f.runs("containerd", "crio"): // Doctor is in there with it.
		return found(problem.PIDNamespace.New("mpsd has a PID namespace of its own, so it can't see containers' processes"))
	}
	return passed("mpsd can see the host's processes")
}
