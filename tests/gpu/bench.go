package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	// A small batch is 16 blocks, which leave most of a GPU idle. A greedy one is 8192.
	smallBatch  = 2
	greedyBatch = 1024
	warmUp      = 200 * time.Millisecond
	// maxDuration lets a client finish its command within waitTimeout.
	maxDuration = 10 * time.Second
	maxClients  = 8
	baseline    = "time-slicing"
	byHand      = "plain MPS"
)

var clientCounts = []int{1, 2, 4, maxClients}

// The parts of the benchmark. All but the first need PyTorch.
const (
	partKernels   = "kernels"
	partServers   = "servers"
	partOneJob    = "one-job"
	partThreeJobs = "three-jobs"
)

var benchParts = []string{partKernels, partServers, partOneJob, partThreeJobs}

func partNames(list string) ([]string, error) {
	names := splitList(list)
	for _, name := range names {
		if !slices.Contains(benchParts, name) {
			return nil, fmt.Errorf("no part is called %q; use %s", name, strings.Join(benchParts, ", "))
		}
	}
	return names, nil
}

func runBench(ctx context.Context, m *machine) {
	if m.wants(partKernels) {
		m.benchKernels(ctx)
	}
	m.benchTorch(ctx)
	m.report.printFigures()
	for _, goal := range targets {
		if m.wants(goal.part) {
			m.report.addTarget(goal)
		}
	}
}

// benchKernels takes every figure once in each round, so that drift in the GPU's clocks falls on all of them.
func (m *machine) benchKernels(ctx context.Context) {
	for round := 1; round <= m.rounds && ctx.Err() == nil; round++ {
		printLine(fmt.Sprintf("Round %d of %d.", round, m.rounds))
		m.run(ctx, probe{name: baseline, claim: "Measured without MPS.", run: benchTimeSlicing}, nil)
		m.run(ctx, probe{name: "plain-mps", claim: "Measured under an MPS daemon that was started by hand.", run: benchPlainMPS}, nil)
		if m.run(ctx, readyCheck, nil) {
			m.run(ctx, probe{name: "mpshare", claim: "Measured in shares with no ceiling.", run: benchShares}, nil)
			for _, p := range ceilingBenches() {
				m.run(ctx, p, nil)
			}
		}
		if err := m.stopMpsd(); err != nil {
			m.report.add(probe{name: "drain", claim: "mpsd lets go between rounds."}, false, "", err)
			break
		}
	}
}

func benchTimeSlicing(t *trial) (bool, string) {
	t.needSharedMode()
	return t.benchWithSameClients(baseline, t.bareLaunch)
}

func benchPlainMPS(t *trial) (bool, string) {
	l, stop := t.startPlainMPS()
	defer stop()
	return t.benchWithSameClients(byHand, func() launch { return l })
}

func (t *trial) benchShare(keys ...string) launch {
	return t.book(min(t.shareSize(), t.mpsd.gpu.Usable/maxClients), keys...).launch
}

func benchShares(t *trial) (bool, string) {
	return t.benchWithSameClients("mpshare", func() launch { return t.benchShare() })
}

// ceilingBenches each need shares of their own.
func ceilingBenches() (probes []probe) {
	const ceilings = "mpshare, ceilings"
	for _, count := range clientCounts[1:] {
		compute := fmt.Sprint("compute=", 100/count)
		probes = append(probes, probe{name: "ceilings", claim: fmt.Sprintf("Measured in %d shares with %s.", count, compute),
			run: func(t *trial) (bool, string) {
				return true, t.benchSmallClients(ceilings, t.workers(count, func() launch { return t.benchShare(compute) }))
			}})
	}
	for _, pair := range []struct {
		setup          string
		victim, greedy []string
	}{
		{ceilings, []string{"compute=50"}, []string{"compute=50"}},
		{"mpshare, low priority", nil, []string{"priority=low"}},
		{"mpshare, ceilings and low priority", []string{"compute=50"}, []string{"compute=50", "priority=low"}},
	} {
		probes = append(probes, probe{name: "neighbour", claim: fmt.Sprintf("Measured beside a greedy share with %v.", pair.greedy),
			run: func(t *trial) (bool, string) {
				return true, t.benchNeighbour(pair.setup, t.worker(t.benchShare(pair.victim...)), t.worker(t.benchShare(pair.greedy...)))
			}})
	}
	return probes
}

// workers starts clients side by side, as a context takes a while.
func (t *trial) workers(count int, next func() launch) (clients []*client) {
	for range count {
		clients = append(clients, t.spawn(next()))
	}
	loadAll(clients)
	return clients
}

func loadAll(clients []*client) {
	for _, step := range []string{"open", "context", "load"} {
		together(clients, step)
	}
}

// benchWithSameClients takes every figure with one set of clients. An idle one gets no time on the GPU.
func (t *trial) benchWithSameClients(setup string, next func() launch) (bool, string) {
	clients := t.workers(maxClients, next)
	var saw string
	for _, count := range clientCounts {
		saw += t.benchSmallClients(setup, clients[:count]) + "; "
	}
	return true, saw + t.benchNeighbour(setup, clients[0], clients[1])
}

func (t *trial) benchSmallClients(setup string, clients []*client) string {
	together(clients, "infer", smallBatch, warmUp.Milliseconds())
	replies := together(clients, "infer", smallBatch, t.duration.Milliseconds())
	if t.err != nil {
		return ""
	}
	return t.report.record(fmt.Sprint("clients: ", len(clients)), setup, summarise(replies...))
}

func (t *trial) benchNeighbour(setup string, victim, greedy *client) string {
	// The neighbour works from before the victim's warm-up until after its last request.
	greedy.send("infer", greedyBatch, (t.duration + 3*warmUp).Milliseconds())
	victim.must("infer", smallBatch, warmUp.Milliseconds())
	own, theirs := victim.must("infer", smallBatch, t.duration.Milliseconds()), greedy.require(greedy.receive())
	if t.err != nil {
		return ""
	}
	t.report.record("the greedy one", setup, summarise(theirs))
	return t.report.record("beside a greedy one", setup, summarise(own))
}
