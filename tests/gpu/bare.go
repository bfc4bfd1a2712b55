package main

import (
	"fmt"
	"slices"
	"time"
)

// bareProbes run before mpsd. They tell a fault of the kit or the machine from one of mpshare.
var bareProbes = slices.Concat([]probe{
	{name: "kernels", claim: "Without MPS, the kit's kernels run on every SM and give right answers.", run: kernelsRun},
	{name: "plain-mps", claim: "MPS that is started by hand serves a client, and limits it.", run: plainMPS},
	heldKillCheck,
}, facts(
	probe{name: "time-slicing", claim: "Without MPS, two processes' kernels take turns.", run: timeSlicing},
	probe{name: "no-daemon-no-limit", claim: "A client that finds no daemon runs, with no limits.", run: noDaemonNoLimit},
	probe{name: "one-uid-at-a-time", claim: "Without multi-user mode, a second uid waits for the first to leave.", run: oneUIDAtATime},
	probe{name: "daemon-limit", claim: "A daemon's limit binds, unless the client's names an unseen device.", run: daemonLimit},
))

func kernelsRun(t *trial) (bool, string) {
	c := t.worker(t.bareLaunch())
	atOnce, _ := c.measureSMs()
	answers := len(c.must("infer", smallBatch, 100).Latencies)
	return atOnce == t.bare.SMs && answers > 0, fmt.Sprintf("%d of %d SMs at once; %d right answers", atOnce, t.bare.SMs, answers)
}

func timeSlicing(t *trial) (bool, string) {
	t.needSharedMode()
	both := measureOverlap(t.worker(t.bareLaunch()), t.worker(t.bareLaunch()))
	return both < overlapRunTime/100, fmt.Sprintf("they overlapped for %s of %s", both, overlapRunTime)
}

func (t *trial) needSharedMode() {
	if t.found.Mode != nil && *t.found.Mode != 0 {
		t.skip("the GPU's compute mode is " + t.found.modeName())
	}
}

func noDaemonNoLimit(t *trial) (bool, string) {
	c := t.connect(t.bareLaunch().with(envLimit, "0=1024M").with(envCeiling, "25"))
	over := c.try("alloc", 2048)
	return !over.failed() && c.context.SMs == t.bare.SMs,
		fmt.Sprintf("2048Mi under a limit of 1024Mi: %s; %d SMs at 25%%", over, c.context.SMs)
}

func plainMPS(t *trial) (bool, string) {
	l, stop := t.startPlainMPS()
	defer stop()
	return t.connect(l.with(envLimit, "0=2048M")).limitBinds(2048)
}

func daemonLimit(t *trial) (bool, string) {
	l, stop := t.startPlainMPS("set_default_device_pinned_mem_limit 0 2G")
	defer stop()
	unset := t.connect(l).try("alloc", 3072)
	higher := t.connect(l.with(envLimit, "0=4096M")).try("alloc", 3072)
	unseen := t.connect(l.with(envLimit, "0=4096M,1=4096M")).try("alloc", 3072)
	return unset.Code == cudaOutOfMemory && higher.Code == cudaOutOfMemory && !unseen.failed(),
		fmt.Sprintf("3Gi under the daemon's 2Gi: %s; with a higher limit: %s; with one for device 1 too: %s", unset, higher, unseen)
}

func oneUIDAtATime(t *trial) (bool, string) {
	const wait = 3 * time.Second
	l, stop := t.startPlainMPS()
	defer stop()
	first, second := t.connect(l), t.spawn(l.withArgs("-u", nobody))
	second.send("open")
	waited := second.silentFor(wait)
	stopClients(first)
	then := second.receive()
	return waited && !then.failed(), fmt.Sprintf("still waiting after %s: %t; then: %s", wait, waited, then)
}
