package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/api"
)

// probe is a claim, and the experiment that tests it.
type probe struct {
	name, claim string
	// fact marks an assumption about the driver. Any other probe checks a promise of mpshare's.
	fact bool
	// extraTime is added to trialTimeout.
	extraTime time.Duration
	// run returns whether the claim held, and what it saw. Neither counts if the trial has an error.
	run func(t *trial) (held bool, saw string)
}

// The rest need these, so they run whatever -only says.
var (
	readyCheck    = probe{name: "mpsd-ready", claim: "mpsd starts an MPS server on this driver.", run: startMpsd}
	grantCheck    = probe{name: "grant", claim: "A grant makes a process an MPS client on the granted GPU.", run: grantConnects}
	fallbackCheck = probe{name: "fallback", claim: "A grant works with multiUser: never and sharedShm: always, which the rest then use.",
		run: func(t *trial) (bool, string) {
			startMpsd(t)
			return grantConnects(t)
		}}
)

// shareProbes need mpsd, and can't harm the GPU.
var shareProbes = slices.Concat(shareChecks, watchdogChecks, limitFacts, mpsFacts, nvmlFacts,
	defaultChecks, isolationChecks, canaryChecks, guardianFacts, []probe{guardianCheck})

func facts(probes ...probe) []probe {
	for i := range probes {
		probes[i].fact = true
	}
	return probes
}

func probeNames(list string) ([]string, error) {
	all := slices.Concat(bareProbes, []probe{readyCheck, grantCheck}, shareProbes, disruptiveProbes)
	names := splitList(list)
	for _, name := range names {
		if !slices.ContainsFunc(all, func(p probe) bool { return p.name == name }) {
			return nil, fmt.Errorf("no check or fact is called %q; a report has their names", name)
		}
	}
	if slices.Contains(names, guardianCheck.name) {
		names = append(names, heldKillCheck.name)
	}
	return names, nil
}

// runChecks goes from the safest to the least safe, so that a crash loses the fewest results.
func runChecks(ctx context.Context, m *machine) {
	m.runAll(ctx, bareProbes, nil)
	blocked := m.startFirstShare(ctx)
	m.runAll(ctx, shareProbes, blocked)
	for _, p := range disruptiveProbes {
		if m.disruptive {
			m.runAll(ctx, []probe{p}, blocked)
		} else if p.fact || slices.Contains(m.only, p.name) {
			m.runAll(ctx, []probe{p}, notRun("it needs -disruptive"))
		}
	}
	for _, f := range untestable {
		m.runAll(ctx, facts(probe{name: f.name, claim: f.claim}), f.why)
	}
}

// startFirstShare gets as far as one client in a share, or returns why the rest can't be tried. If mpsd's
// defaults fail on this driver it tries the oldest way of running MPS, so that the run still tells something.
func (m *machine) startFirstShare(ctx context.Context) error {
	if m.run(ctx, readyCheck, nil) && m.run(ctx, grantCheck, nil) {
		return nil
	}
	if m.mpsd == nil || ctx.Err() != nil {
		return notRun("it needs mpsd")
	}
	m.fallback = true
	if m.run(ctx, fallbackCheck, m.stopMpsd()) {
		return nil
	}
	return notRun("no client could use a share")
}

func (o options) wants(name string) bool { return len(o.only) == 0 || slices.Contains(o.only, name) }

func (m *machine) runAll(ctx context.Context, probes []probe, blocked error) {
	for _, p := range probes {
		if m.wants(p.name) {
			m.run(ctx, p, blocked)
		}
	}
}

// run tests and reports one claim, unless it is blocked, and returns whether it held.
func (m *machine) run(ctx context.Context, p probe, blocked error) (held bool) {
	t := m.newTrial(ctx, trialTimeout+p.extraTime)
	defer t.end()
	var saw string
	t.ok(blocked)
	if t.err == nil && ctx.Err() == nil {
		t.awaitIdle()
	}
	if t.err == nil && ctx.Err() == nil {
		held, saw = p.run(t)
	}
	if ctx.Err() != nil {
		t.err = notRun("the run was stopped: " + context.Cause(ctx).Error())
	}
	m.report.add(p, held, saw, t.err)
	return held && t.err == nil
}

// awaitIdle waits until mpsd, if there is one, has seen the last trial's clients go, and the guardian has let go of them.
func (t *trial) awaitIdle() {
	if t.mpsd == nil {
		return
	}
	if err := t.awaitMpsd(t.ctx); err != nil {
		t.skip("before it began, " + err.Error())
	}
	t.eventually(func() bool {
		status := t.status()
		hasClients := func(g api.GPUStatus) bool { return g.UUID == t.found.UUID && g.Clients > 0 }
		if len(status.Shares) > 0 || slices.ContainsFunc(status.GPUs, hasClients) {
			return false
		}
		view := t.nvml()
		return len(view.MPS) == 0 && len(view.Compute) <= 1 // That is the shared server.
	})
}

func startMpsd(t *trial) (bool, string) {
	if !t.ok(t.launchMpsd()) || !t.ok(t.awaitMpsd(t.ctx)) {
		return false, ""
	}
	gpu, pool := t.mpsd.gpu, t.mpsd.pool
	return true, fmt.Sprintf("%s usable of %s; multi-user %t, shared /dev/shm %t, exclusive %t",
		gpu.Usable, gpu.Memory, pool.MultiUser, pool.SharedShm, gpu.Exclusive)
}

// untestable lists the facts for which the kit has no experiment, so that the report shows the gap.
var untestable = []struct {
	name, claim string
	why         notRun
}{
	{"mig-mode", "A MIG device refuses the exclusive compute mode.", "run the kit on one, and see compute-mode"},
	{"mig-xid", "An Xid in a MIG device carries its GPU instance's id.", "the kit watches for Xids only on a whole card"},
	{"framework-contexts", "PyTorch's context takes 31Mi and 4.4Mi for each SM, and its libraries 73Mi.", "the kit doesn't measure it"},
	{"unlike-gpus", "One server takes unlike models, in the node's order.", "run the kit on such a node, and see own-device-numbers"},
	{"named-shm-users", "Named shared memory works across uids.", "run the kit on driver 555 to 575, and see other-user"},
	{"more-connections", "Clients with more connections each leave room for fewer.", "the kit's clients keep the default"},
	{"bad-gpu-in-pool", "One busy or lost GPU stops a server for several.", "the kit breaks no GPU"},
	{"other-apis", "Vulkan and OpenGL escape the limits; NVENC and OptiX work under MPS.", "the kit has only a CUDA client"},
	{"nccl", "NCCL works with one rank on each GPU.", "the kit has no NCCL"},
	{"wedged-server", "A wedged server makes a new client hang.", "no way is known to wedge one"},
	{"cdi", "A CDI spec gives a container a working driver.", "the kit starts no container"},
	{"cgroup-limits", "Driver 615 limits memory by cgroup.", "mpshare doesn't use that"},
}
