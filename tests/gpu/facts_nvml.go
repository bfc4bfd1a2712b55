package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"mpshare.dev/mpshare/internal/size"
)

// These were measured on an H200. The default reserveMemory must cover the server, and booking.Slack the excess.
const (
	serverMiB  size.MiB = 66
	nvmlExcess size.MiB = 2
)

// nvmlFacts are what mpsd's accounting takes NVML to do.
var nvmlFacts = facts(
	probe{name: "sms-from-cores", claim: "mpsd's SM count, made from NVML's cores, is CUDA's.", run: smsFromCores},
	probe{name: "server-memory", claim: "NVML lists the server as a compute process of at most 66Mi.", run: serverMemory},
	probe{name: "mps-list", claim: "NVML's MPS list has each client's pid and memory.", run: mpsList},
	probe{name: "compute-list", claim: "NVML's compute list has MPS's clients too.", run: computeList},
	probe{name: "use-within-limit", claim: "NVML's figure for a client that fills its limit is within 2Mi of it.", run: useWithinLimit},
	probe{name: "busy-is-time", claim: "One small kernel makes the whole GPU look busy.", run: busyIsTime},
	probe{name: "work-goes-to-server", claim: "NVML gives a client's SM time to the server's pid.", run: workGoesToServer},
	probe{name: "list-cost", claim: "NVML's list of MPS clients takes under 1ms of CPU, which is 1% of a core for each GPU.", run: listCost},
)

func find(list []nvmlProcess, pid int) (nvmlProcess, bool) {
	if i := slices.IndexFunc(list, func(p nvmlProcess) bool { return p.PID == pid }); i >= 0 {
		return list[i], true
	}
	return nvmlProcess{}, false
}

func smsFromCores(t *trial) (bool, string) {
	return t.mpsd.gpu.SMs == t.bare.SMs,
		fmt.Sprintf("%d cores at capability %s: %d SMs, and CUDA has %d", t.found.Cores, t.mpsd.gpu.Capability, t.mpsd.gpu.SMs, t.bare.SMs)
}

func serverMemory(t *trial) (bool, string) {
	idle := t.nvml().Compute
	t.connect(t.book(t.shareSize()).launch)
	serving := t.nvml().Compute
	server, listed := find(serving, t.mpsd.pool.ServerPID)
	return listed && server.Used >= 0 && server.Used <= serverMiB,
		fmt.Sprintf("the server is pid %s; the list is %v when idle, and %v with a client", t.server(), idle, serving)
}

func mpsList(t *trial) (bool, string) {
	c := t.connect(t.book(t.shareSize()).launch)
	c.must("alloc", 256)
	list := t.nvml().MPS
	own, _ := find(list, c.pid)
	return own.Used >= 256, fmt.Sprintf("pid %d took 256Mi; the list is %v", c.pid, list)
}

func computeList(t *trial) (bool, string) {
	c := t.connect(t.book(t.shareSize()).launch)
	list := t.nvml().Compute
	_, listed := find(list, c.pid)
	return listed, fmt.Sprintf("the client is pid %d; the list is %v", c.pid, list)
}

func useWithinLimit(t *trial) (bool, string) {
	c := t.connect(t.book(t.shareSize()).launch)
	c.alsoInfers()
	got := c.must("fill", int64(t.shareSize())).Filled
	own, _ := find(t.nvml().MPS, c.pid)
	if own.Used <= 0 {
		t.skip("NVML has no figure for the client")
	}
	return max(own.Used-t.shareSize(), t.shareSize()-own.Used) <= nvmlExcess,
		fmt.Sprintf("of %s it got %s, and NVML says %s", t.shareSize(), got, own.Used)
}

// whileSpinning keeps one warp busy for three seconds, and asks NVML until its answer is enough.
func (t *trial) whileSpinning(enough func(nvmlView) bool) (c *client, view nvmlView) {
	c = t.worker(t.book(t.shareSize(), "compute=10").launch)
	c.send("spin", 300, 1, 32, 10_000)
	ctx, cancel := context.WithTimeout(t.ctx, 2500*time.Millisecond)
	defer cancel()
	poll(ctx, func() bool { view = t.nvml(); return t.err != nil || enough(view) })
	c.require(c.receive())
	return c, view
}

func busyIsTime(t *trial) (bool, string) {
	full := func(v nvmlView) bool { return v.Busy != nil && *v.Busy >= 90 }
	_, view := t.whileSpinning(full)
	if view.Busy == nil {
		t.skip("NVML has no such figure here")
		return false, ""
	}
	return full(view), fmt.Sprintf("%d%% busy", *view.Busy)
}

func workGoesToServer(t *trial) (bool, string) {
	c, view := t.whileSpinning(func(nvmlView) bool { return false }) // The last answer is the surest to be about this client.
	if len(view.Working) == 0 {
		t.skip("NVML gave SM time to no process")
	}
	return slices.Contains(view.Working, t.mpsd.pool.ServerPID) && !slices.Contains(view.Working, c.pid),
		fmt.Sprintf("it went to %v; the server is %s, and the client %d", view.Working, t.server(), c.pid)
}

// nvmlSamples is what nvml-probe prints after two seconds of asking for the list of MPS clients.
type nvmlSamples struct {
	Latencies  []time.Duration `json:"latencies"`
	CPUPerCall time.Duration   `json:"cpuPerCall"`
	// Peak is the most that any client held.
	Peak size.MiB `json:"peakMiB"`
}

func (t *trial) sampleNVML() (samples nvmlSamples, err error) {
	err = t.probeNVML(t.ctx, &samples, trimUUIDPrefix(t.found.UUID), "sample")
	return samples, err
}

func listCost(t *trial) (bool, string) {
	s, held, saw := t.book(t.shareSize(), "compute=10"), true, []string{}
	for _, count := range []int{1, maxClients} {
		for t.err == nil && len(t.clients) < count {
			t.connect(s.launch)
		}
		samples, err := t.sampleNVML()
		if !t.ok(err) {
			return false, ""
		}
		held = held && samples.CPUPerCall < time.Millisecond
		saw = append(saw, fmt.Sprintf("with %d: median %s, p99 %s, CPU %s",
			count, percentile(samples.Latencies, 50), percentile(samples.Latencies, 99), samples.CPUPerCall))
	}
	return held, strings.Join(saw, "; ")
}
