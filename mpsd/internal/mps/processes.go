package mps

import (
	"context"
	"encoding/json"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/proc"
)

// killTimeout is how long a killed process gets to leave the driver.
const killTimeout = 10 * time.Second

// Found is a daemon that an earlier mpsd started.
type Found struct {
	Spec
	daemon    proc.ID
	multiUser bool
}

// Find returns the daemons that run under poolsDir, and kills the servers that have outlived theirs.
func Find(ctx context.Context, poolsDir string) ([]Found, error) {
	processes, err := driver.MPSProcesses()
	found, orphans := classify(processes, poolsDir, isDaemon)
	kill(ctx, orphans...)
	return found, err
}

// classify picks the processes of the pools under poolsDir: their daemons, and the servers that have none.
func classify(processes []driver.MPSProcess, poolsDir string, isDaemon func(proc.Info) bool) (found []Found, orphans []proc.ID) {
	processes = slices.DeleteFunc(processes, func(p driver.MPSProcess) bool { return filepath.Dir(p.PoolDir) != poolsDir })
	for _, p := range processes {
		if isDaemon(p.Info) {
			spec := Spec{
				Dir: p.PoolDir, GPUs: strings.Split(p.Env[envGPUs], ","),
				MultiUser: p.Env[envMultiUser] != "", SharedShm: p.Env[envSharedShm] == "true",
			}
			_ = json.Unmarshal([]byte(p.Env[envTenant]), &spec.Tenant) // A shared pool has none.
			found = append(found, Found{spec, p.ID, strings.HasPrefix(p.Env[envMultiUser], "-")})
		}
	}
	for _, p := range processes {
		if !slices.ContainsFunc(found, func(f Found) bool { return f.Dir == p.PoolDir }) {
			orphans = append(orphans, p.ID)
		}
	}
	return found, orphans
}

// isDaemon asks for root, as any user can start a process with any environment.
func isDaemon(p proc.Info) bool {
	uid, err := proc.UID(p.PID)
	return err == nil && uid == 0 && p.Session == p.PID
}

func kill(ctx context.Context, processes ...proc.ID) {
	ctx, cancel := context.WithTimeout(ctx, killTimeout)
	defer cancel()
	for _, p := range processes {
		_ = p.Signal(unix.SIGKILL) // It may have exited by itself.
	}
	for _, p := range processes {
		p.Wait(ctx)
	}
}

// killAll kills the pool's daemon and servers. A new daemon would not know of a server that was left.
func (p *Pool) killAll(ctx context.Context, daemon proc.ID) {
	kill(ctx, daemon) // First, so that it starts no more.
	if daemon.PID > 0 {
		// It is our child if this process started it, before an exec of itself too.
		_, _ = unix.Wait4(daemon.PID, nil, unix.WNOHANG, nil)
	}
	processes, err := driver.MPSProcesses()
	if err != nil {
		p.log.WithError(err).Warn("can't look for MPS servers that were left")
	}
	var servers []proc.ID
	for _, process := range processes {
		if process.PoolDir == p.Dir {
			servers = append(servers, process.ID)
		}
	}
	kill(ctx, servers...)
}
