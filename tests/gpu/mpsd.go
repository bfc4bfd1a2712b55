package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
)

const (
	// readyTimeout outlasts the point at which mpsd calls a server's start slow.
	readyTimeout = 45 * time.Second
	// failureGrace is how long a pool may show a problem before that is taken as its answer.
	failureGrace = 20 * time.Second
	drainTimeout = time.Minute
)

// daemon is the kit's own mpsd.
type daemon struct {
	process
	*api.Client
	// gpu and pool are the tested GPU and its pool, as last seen ready.
	gpu  api.GPUStatus
	pool api.PoolStatus
}

// mpsdConfig is the part of mpsd's config file that the kit sets. JSON is YAML.
type mpsdConfig struct {
	GPUs          []string    `json:"gpus,omitempty"`
	DriverRoot    string      `json:"driverRoot"`
	ExclusiveMode bool        `json:"exclusiveMode"`
	MultiUser     config.When `json:"multiUser,omitempty"`
	SharedShm     config.When `json:"sharedShm,omitempty"`
	trialConfig
}

// trialConfig is what a trial may change for its own time.
type trialConfig struct {
	GuardianHold string            `json:"guardianHold,omitempty"`
	Defaults     map[string]string `json:"defaults,omitempty"`
}

// launchMpsd starts mpsd, which adopts whatever the last one left.
func (m *machine) launchMpsd() error { return m.launchMpsdWith(trialConfig{}) }

func (m *machine) launchMpsdWith(changes trialConfig) error {
	if _, err := m.control(context.Background(), ""); err != nil {
		return err
	}
	settings := mpsdConfig{GPUs: splitList(m.gpus), DriverRoot: m.install.Root, ExclusiveMode: !m.leaveMode, trialConfig: changes}
	if m.fallback {
		settings.MultiUser, settings.SharedShm = config.Never, config.Always
	}
	data, err := json.Marshal(settings)
	if err = errors.Join(err, os.WriteFile(m.path("config.yaml"), data, 0o644)); err != nil {
		return err
	}
	cmd := m.command(context.Background(), m.program("mpsd"), "-state-dir", m.path("state"), "-cdi-dir", m.path("cdi"),
		"-config", m.path("config.yaml"), "-metrics-address", "", "-log-level", "debug")
	p, err := m.startLogged(cmd, "mpsd")
	if err == nil {
		m.mpsd = &daemon{process: p, Client: api.NewClient(m.socket())}
	}
	return err
}

// restartMpsd replaces mpsd, and leaves MPS running.
func (m *machine) restartMpsd(changes trialConfig) error {
	m.mpsd.signal(syscall.SIGTERM)
	m.mpsd.reap()
	return m.launchMpsdWith(changes)
}

// reconfigure changes mpsd's config until the trial ends.
func (t *trial) reconfigure(changes trialConfig) {
	if t.err != nil {
		return
	}
	t.reconfigured = true
	if t.ok(t.restartMpsd(changes)) {
		t.ok(t.awaitMpsd(t.ctx))
	}
}

// withoutGuardian is for a trial that wants to see what the driver does by itself. It comes before the trial's clients.
func (t *trial) withoutGuardian() { t.reconfigure(trialConfig{GuardianHold: "0s"}) }

func (m *machine) socket() string { return api.SocketIn(m.path("state")) }

// controlDir is where mpsd keeps the tested pool's privileged socket.
func (m *machine) controlDir() string { return m.path("state", "pools", m.mpsd.pool.Name, "own") }

// awaitMpsd returns once the tested GPU has an MPS server, or with the reason that it has none.
func (m *machine) awaitMpsd(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readyTimeout)
	defer cancel()
	d, began, ready, problem := m.mpsd, time.Now(), false, "it did not answer"
	poll(ctx, func() bool {
		status, err := d.Status(ctx)
		if err != nil {
			return !d.alive()
		}
		g := slices.IndexFunc(status.GPUs, func(g api.GPUStatus) bool { return g.UUID == m.found.UUID })
		p := slices.IndexFunc(status.Pools, func(p api.PoolStatus) bool { return slices.Contains(p.GPUs, m.found.UUID) })
		problem = cmp.Or(status.Problem, "it has no server for "+m.found.UUID)
		if g >= 0 {
			problem = cmp.Or(status.GPUs[g].Problem, problem)
		}
		if g >= 0 && p >= 0 {
			d.gpu, d.pool = status.GPUs[g], status.Pools[p]
			problem = cmp.Or(d.pool.Problem, problem)
			ready = !status.Starting && d.pool.Ready && d.pool.ServerPID != 0
		}
		return ready || !status.Starting && time.Since(began) > failureGrace
	})
	switch {
	case ready:
		return nil
	case !d.alive():
		return fmt.Errorf("mpsd ended (%s); see its log in %s", d.ProcessState, m.out)
	}
	return fmt.Errorf("mpsd is not ready: %s", problem)
}

// stopMpsd drains the node, as an operator would, and then stops mpsd. It takes no context: nothing may cut it short.
func (m *machine) stopMpsd() error {
	if m.mpsd == nil {
		return nil
	}
	defer func() { m.mpsd = nil }()
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	if !m.mpsd.alive() { // Only an mpsd knows which modes to put back.
		if err := m.launchMpsd(); err != nil {
			return err
		}
	}
	answered := false
	poll(ctx, func() bool {
		_, err := m.mpsd.Status(ctx)
		answered = err == nil
		return answered || !m.mpsd.alive()
	})
	if _, err := os.Stat(m.path("state", "pools")); !answered && err != nil && !m.mpsd.alive() {
		return nil // It can't start here, and has changed nothing.
	}
	m.keepMPSLogs()
	out, err := m.command(ctx, m.program("mpshare"), "--socket", m.socket(), "drain", "--timeout", "2s", "--force").CombinedOutput()
	m.mpsd.signal(syscall.SIGTERM)
	m.mpsd.reap()
	if err != nil {
		return fmt.Errorf("the drain failed (%w: %s), so MPS may still run; "+
			"start `mpsd -state-dir %s -config %s`, and run `mpshare --socket %s drain`",
			err, out, m.path("state"), m.path("config.yaml"), m.socket())
	}
	return os.RemoveAll(m.path("state")) // It records the drain.
}

// keepMPSLogs copies what it can of the pools' logs into the report.
func (m *machine) keepMPSLogs() {
	paths, _ := filepath.Glob(m.path("state", "logs", "*.log"))
	to, err := m.report.openLog("mps")
	if err != nil {
		return
	}
	defer to.Close()
	for _, path := range paths {
		if from, err := os.Open(path); err == nil {
			_, _ = io.Copy(to, from)
			_ = from.Close()
		}
	}
}
