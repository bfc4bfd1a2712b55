package driver

import (
	"strings"

	"mpshare.dev/mpshare/internal/proc"
)

// PoolVariable is in the environment of the daemons that mpsd started, and of their servers.
const PoolVariable = "MPSHARE_POOL_DIR"

// MPSProcess is an MPS control daemon that an mpsd started, or one of its servers.
type MPSProcess struct {
	proc.Info
	// PoolDir is its pool's folder.
	PoolDir string
	Env     map[string]string
}

// MPSProcesses lists the MPS processes of every mpsd on this node. It goes by the processes themselves, as a pid file proves nothing.
func MPSProcesses() ([]MPSProcess, error) {
	all, err := proc.All()
	var ours []MPSProcess
	for _, info := range all {
		// A tenant can copy the name and the variable, but not the namespace.
		if !strings.HasPrefix(info.Name, "nvidia-cuda-mps") || !proc.SharesNamespace(info.PID, "pid") {
			continue
		}
		if env, _ := proc.Environ(info.PID); env[PoolVariable] != "" {
			ours = append(ours, MPSProcess{Info: info, PoolDir: env[PoolVariable], Env: env})
		}
	}
	return ours, err
}
