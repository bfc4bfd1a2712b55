package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/size"
)

const (
	serverBatch          = 8
	serverPause          = 5 * time.Millisecond
	jobMemory   size.MiB = 16 * 1024
	// A server that pauses makes few requests, so its p99 is taken over this many times -duration.
	latencyDurations = 3
)

// The loads and the setups that the targets are about.
const (
	loadServers      = "PyTorch: 8 servers"
	loadServerAlone  = "PyTorch: server alone"
	loadJobAlone     = "PyTorch: job alone"
	loadBesideJob    = "PyTorch: server beside 1 job"
	loadBesideJobs   = "PyTorch: server beside 3 jobs"
	loadJobBeside    = "PyTorch: 1 job beside server"
	loadJobsBeside   = "PyTorch: 3 jobs beside server"
	setupShares      = "mpshare"
	setupCeilings    = "mpshare, compute 12"
	setupCappedJob   = "mpshare, job at 50 and low"
	setupOwn         = "own server"
	setupOwnCapped   = "own server, jobs at 25 and low"
	setupOwnEach     = "own server, jobs in their own"
	setupCappedPlain = "plain MPS, job at 50 and low"
)

// torchSetup is one way to run a part's load. Those of mpshare have the keys of the servers' and the jobs' shares.
type torchSetup struct {
	part, name  string
	server, job []string
}

var (
	setupsWithoutMpsd = []torchSetup{
		{part: partServers, name: baseline}, {part: partServers, name: byHand},
		{part: partOneJob, name: baseline}, {part: partOneJob, name: setupCappedPlain},
		{part: partThreeJobs, name: baseline}, {part: partThreeJobs, name: byHand},
	}
	setupsInShares = []torchSetup{
		{partServers, setupShares, nil, nil},
		{partServers, setupCeilings, []string{"compute=12"}, nil},
		{partOneJob, setupShares, nil, nil},
		{partOneJob, setupCappedJob, nil, []string{"compute=50", "priority=low"}},
		{partThreeJobs, setupOwn, []string{ownServer}, nil},
		{partThreeJobs, setupOwnCapped, []string{ownServer}, []string{"compute=25", "priority=low"}},
		{partThreeJobs, setupOwnEach, []string{ownServer}, []string{ownServer}},
	}
)

// benchTorch takes all of a setup's rounds with the same processes, as PyTorch is slow to start.
func (m *machine) benchTorch(ctx context.Context) {
	if !slices.ContainsFunc(setupsInShares, func(s torchSetup) bool { return m.wants(s.part) }) {
		return
	}
	var to torch
	if !m.run(ctx, probe{name: "pytorch", claim: "PyTorch is installed.", run: func(t *trial) (bool, string) {
		to = t.findTorch()
		return true, fmt.Sprintf("%s, for %s", to.version, to.python)
	}}, nil) {
		return
	}
	runAll := func(setups []torchSetup) {
		for _, s := range setups {
			if m.wants(s.part) {
				m.run(ctx, probe{name: s.part, claim: "Measured: " + s.name + ".", extraTime: time.Duration(m.rounds) * 10 * m.duration,
					run: func(t *trial) (bool, string) { return true, t.benchSetup(to, s) }}, nil)
			}
		}
	}
	runAll(setupsWithoutMpsd)
	if m.run(ctx, readyCheck, nil) {
		runAll(setupsInShares)
	}
}

func (t *trial) benchSetup(to torch, s torchSetup) string {
	servers, batch, jobs := 1, serverBatch, map[string]int{partOneJob: 1, partThreeJobs: 3}[s.part]
	if s.part == partServers {
		servers, batch = maxClients, 1
	}
	if need := size.MiB(jobs)*jobMemory + 5*1024; t.bare.Total < need {
		t.skip(fmt.Sprintf("it needs a GPU of %s", need))
		return ""
	}
	server, job := t.bareLaunch, t.bareLaunch
	switch s.name {
	case baseline:
		t.needSharedMode()
	case byHand, setupCappedPlain:
		l, stop := t.startPlainMPS()
		defer stop()
		server = func() launch { return l }
		job = server
		if s.name == setupCappedPlain {
			job = func() launch { return l.with(envCeiling, "50").with(envPriority, "1") }
		}
	default:
		if slices.Contains(s.server, ownServer) {
			t.needSecondServer()
		}
		server, job = func() launch { return t.benchShare(s.server...) }, func() launch { return t.book(jobMemory, s.job...).launch }
	}
	var clients []*client
	for range servers {
		clients = append(clients, t.spawn(to.server(server(), batch)))
	}
	for range jobs {
		clients = append(clients, t.spawn(to.job(job())))
	}
	loadAll(clients)
	// A process that missed its daemon would be time-sliced, and say nothing.
	if listed := len(t.nvml().MPS); s.name != baseline && listed < len(clients) {
		t.ok(fmt.Errorf("only %d of %d processes use MPS", listed, len(clients)))
	}
	for range t.rounds {
		if jobs == 0 {
			t.benchServers(s.name, clients)
		} else {
			t.benchBesideJobs(s.name, clients[0], clients[1:])
		}
	}
	return fmt.Sprintf("%d processes; rounds: %d", len(clients), t.rounds)
}

// record keeps a sample, unless the trial has failed.
func (t *trial) record(load, setup string, replies ...reply) {
	if t.err == nil {
		t.report.record(load, setup, summarise(replies...))
	}
}

func (t *trial) benchServers(setup string, servers []*client) {
	together(servers, "infer", 0, warmUp.Milliseconds())
	t.record(loadServers, setup, together(servers, "infer", 0, t.duration.Milliseconds())...)
}

func (t *trial) benchBesideJobs(setup string, server *client, jobs []*client) {
	serve := func() reply {
		server.must("infer", serverPause.Microseconds(), warmUp.Milliseconds())
		return server.must("infer", serverPause.Microseconds(), latencyDurations*t.duration.Milliseconds())
	}
	serverLoad, jobLoad := loadBesideJobs, loadJobsBeside
	if len(jobs) == 1 {
		serverLoad, jobLoad = loadBesideJob, loadJobBeside
		t.record(loadServerAlone, setup, serve())
		t.record(loadJobAlone, setup, jobs[0].must("infer", 0, t.duration.Milliseconds()))
	}
	for _, job := range jobs {
		job.send("infer", 0, time.Hour.Milliseconds())
	}
	served := serve()
	steps := together(jobs, "") // An empty line stops a job after its step.
	t.record(serverLoad, setup, served)
	t.record(jobLoad, setup, steps...)
}
