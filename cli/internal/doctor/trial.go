package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/wait"
)

// runTrialIfSafe tries the GPUs while mpsd gives no status. If there is still none afterwards, it says why.
func (f *facts) runTrialIfSafe(ctx context.Context) (noStatus string) {
	ownMPS, err := driver.MPSProcesses()
	switch {
	case f.mpsdPID != 0 || f.runs(mpsdProgram):
		return "mpsd does not answer"
	case err != nil || len(ownMPS)+len(f.otherMPS) > 0:
		return "mpsd is down; MPS is running, and is left alone"
	case f.configErr != nil:
		return "until the config check passes"
	case f.Passive:
		return "mpsd is down"
	}
	if err := f.tryGPUs(ctx); err != nil {
		return "mpsd is down, and a trial of the GPUs failed: " + err.Error()
	}
	return ""
}

// tryGPUs runs an mpsd of its own until that has started its servers or knows why it can't.
// No front end can reach it, and it changes no compute mode.
func (f *facts) tryGPUs(ctx context.Context) error {
	dir, err := os.MkdirTemp("/run", "mpshare-trial") // MPS needs a short path that every uid can search.
	if err != nil {
		return err
	}
	defer clearTrial(dir)
	cmd, err := f.trialCommand(dir)
	if err != nil {
		return err
	}
	var log strings.Builder
	cmd.Stderr = &log
	if err := cmd.Start(); err != nil {
		return err
	}
	alive, markExited := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		_ = cmd.Wait() // Its log says more than its status.
		markExited()
	}()
	client := api.NewClient(api.SocketIn(dir))
	for began := time.Now(); !exists(api.SocketIn(dir)) && alive.Err() == nil && time.Since(began) < settleTimeout; {
		wait.Sleep(alive, settlePoll)
	}
	status, err := settledStatus(ctx, client, false)
	if err == nil {
		f.setStatus(status)
		forgetTrialPaths(f.status, dir)
	}
	stopPools(alive, client)
	_ = cmd.Process.Signal(syscall.SIGKILL) // It has nothing to save, and may have ended.
	wait.Sleep(alive, callTimeout)
	if err != nil && alive.Err() != nil {
		stderr := strings.TrimSpace(log.String())
		return fmt.Errorf("mpsd said %q", stderr[strings.LastIndexByte(stderr, '\n')+1:])
	}
	return err
}

// forgetTrialPaths keeps remedies from pointing into a folder that is about to go.
func forgetTrialPaths(status *api.Status, dir string) {
	paths := []string{filepath.Join(dir, "cdi"), runCDIDir}
	for _, pool := range status.Pools {
		paths = append(paths, pool.Log, "its log in the archive from --bundle")
	}
	lasting := strings.NewReplacer(paths...)
	rewrite := func(p *problem.Problem) {
		if p != nil {
			p.Cause, p.Remedy = lasting.Replace(p.Cause), lasting.Replace(p.Remedy)
		}
	}
	for _, gpu := range status.GPUs {
		for _, finding := range gpu.Findings {
			rewrite(finding)
		}
	}
	for _, pool := range status.Pools {
		rewrite(pool.Fault)
	}
}

func (f *facts) trialCommand(dir string) (*exec.Cmd, error) {
	self, _ := os.Executable()
	program, err := exec.LookPath(filepath.Join(filepath.Dir(self), mpsdProgram))
	if err != nil {
		program, err = exec.LookPath(mpsdProgram)
	}
	if err != nil {
		return nil, errors.New("mpsd is neither beside mpshare nor on PATH")
	}
	settings := map[string]any{
		"exclusiveMode": false, "guardianHold": "0s", "driverRoot": f.config.DriverRoot, "pools": f.config.Pools,
		"multiUser": f.config.MultiUser, "sharedShm": f.config.SharedShm,
	}
	if gpus := f.config.GPUs; gpus.Only != nil {
		settings["gpus"] = gpus.Only
	} else if gpus.All {
		settings["gpus"] = "all"
	}
	configFile, specs := filepath.Join(dir, "config.json"), filepath.Join(dir, "cdi")
	data, err := json.Marshal(settings)
	if err := cmp.Or(err, os.WriteFile(configFile, data, 0o600), linkSpecs(specs)); err != nil {
		return nil, err
	}
	cmd := exec.Command(program, "-config", configFile, "-state-dir", dir, "-cdi-dir", specs, "-metrics-address=")
	cmd.Env = []string{} // As a service has, and without systemd's socket.
	// Ctrl-C must not reach it before it has stopped its daemons.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGTERM}
	return cmd, nil
}

// linkSpecs shows the trial the node's CDI specs in a folder where the runtimes won't find what it adds.
func linkSpecs(dir string) error {
	err := os.Mkdir(dir, 0o700)
	entries, _ := os.ReadDir(runCDIDir) // The node may have none.
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), "mpshare-") {
			err = cmp.Or(err, os.Symlink(filepath.Join(runCDIDir, entry.Name()), filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

// clearTrial removes the trial's folder, and ends whatever an mpsd that died has left running from it.
func clearTrial(dir string) {
	processes, _ := driver.MPSProcesses() // From here on, nothing more can be done about a failure.
	for _, p := range processes {
		if strings.HasPrefix(p.PoolDir, dir+"/") {
			_ = p.Signal(syscall.SIGKILL)
		}
	}
	for _, mount := range []string{"shm", "logs"} {
		_ = unix.Unmount(filepath.Join(dir, mount), unix.MNT_DETACH)
	}
	_ = os.RemoveAll(dir)
}

// stopPools drains the trial, as MPS's daemons would outlive it.
func stopPools(ctx context.Context, client *api.Client) {
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	for ctx.Err() == nil {
		if _, err := client.Drain(ctx, api.DrainRequest{}); err == nil {
			if status, err := client.Status(ctx); err == nil && len(status.Pools) == 0 {
				return
			}
		}
		wait.Sleep(ctx, settlePoll)
	}
}
