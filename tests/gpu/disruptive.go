package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/wait"
)

// disruptiveProbes may crash a client, fault the server or leave the GPU in need of a reset.
var disruptiveProbes = slices.Concat(facts(
	probe{name: "client-count", claim: "A GPU takes 48 clients, or 60 from driver 590, and the next gets error 808.", run: clientCount},
	probe{name: "private-shm", claim: "A client with a /dev/shm of its own works only from driver 580.", run: privateShm},
	probe{name: "under-two-sms", claim: "A client whose percentage is under two SMs fails.", run: underTwoSMs},
	probe{name: "xid-69", claim: "A client whose percentage is under two SMs raises Xid 69.", run: tooFewSMsRaiseXid},
	probe{name: "terminate-is-safe", claim: "terminate_client in mid-kernel, then a kill, harms no neighbour.", run: terminateIsSafe},
	probe{name: "daemon-death", claim: "A server and its clients outlive the control daemon.", run: daemonDeath},
	probe{name: "kill-harms", claim: "Killing a client in mid-kernel, with no guardian, harms a neighbour.", run: killHarms},
	probe{name: "fault-spreads", claim: "A fatal fault hits a neighbour, and new clients get 807 from the server.", run: faultSpreads},
), []probe{
	{name: "fault-stays-in", claim: "A fatal fault in a share's own server doesn't reach the shared one.", run: faultStaysIn},
	{name: "fault-stays-out", claim: "A fatal fault in the shared server doesn't reach a share's own.", run: faultStaysOut},
	{name: "fault-recovery", claim: "After a fatal fault, mpsd brings the pool back by itself.", run: faultRecovery},
})

// longKernel is long enough to be caught in the middle of.
const longKernel = 2 * time.Second

// withoutMpsd freezes mpsd, which would otherwise repair what a trial wants to observe.
func (t *trial) withoutMpsd(observe func()) {
	if t.err == nil {
		t.mpsd.signal(syscall.SIGSTOP)
		defer t.mpsd.signal(syscall.SIGCONT)
		observe()
	}
}

func clientCount(t *trial) (bool, string) {
	want := 48
	if t.found.Driver.Branch() >= 590 {
		want = 60
	}
	// One share of the whole GPU, and a low ceiling, which keeps each context small.
	s := t.book(t.bookable(), "compute=5")
	var last reply
	count := 0
	for ; count <= want+16; count++ {
		last = t.spawn(s.launch).tryContext()
		if last.failed() {
			break
		}
	}
	if last.Code == cudaOutOfMemory {
		t.skip(fmt.Sprintf("memory ran out after %d clients", count))
	}
	return count == want && last.Code == cudaMaxClients, fmt.Sprintf("%d clients, and then %s", count, last)
}

func privateShm(t *trial) (bool, string) {
	result := t.spawn(t.book(t.shareSize()).withArgs("-t")).tryContext()
	return result.failed() == t.found.Driver.NeedsSharedShm(), result.String()
}

func underTwoSMs(t *trial) (bool, string) {
	percent := 199 / t.bare.SMs
	if percent == 0 {
		t.skip("1% of this GPU is two SMs")
	}
	c := t.spawn(t.book(t.shareSize()).with(envCeiling, strconv.Itoa(percent)))
	result := c.tryContext()
	if !result.failed() {
		c.must("load")
		result = c.try("infer", smallBatch, 100)
	}
	return result.failed(), fmt.Sprintf("at %d%% it saw %d SMs: %s", percent, c.context.SMs, result)
}

func tooFewSMsRaiseXid(t *trial) (bool, string) {
	const want = "69"
	var stdout syncBuffer
	cmd := t.command(t.ctx, t.program("nvml-probe"), trimUUIDPrefix(t.found.UUID), "xid")
	cmd.Stdout = &stdout
	watcher, err := start(cmd)
	if !t.ok(err) {
		return false, ""
	}
	defer watcher.reap()
	t.eventually(func() bool { return stdout.String() != "" || !watcher.alive() })
	if stdout.String() == "" {
		t.skip("NVML reports no Xids for this device")
	}
	_, saw := underTwoSMs(t)
	watcher.endsWithin(waitTimeout)
	_, xid, _ := strings.Cut(stdout.String(), "\n")
	return xid == want, fmt.Sprintf("%s; Xid: %s", saw, xid)
}

// busyPair returns a worker in the middle of a long kernel, and a neighbour whose work outlasts that. No guardian holds either.
func (t *trial) busyPair() (c, neighbour *client) {
	t.withoutGuardian()
	c, neighbour = t.worker(t.book(t.shareSize(), "compute=50").launch), t.worker(t.book(t.shareSize(), "compute=50").launch)
	neighbour.send("infer", smallBatch, 2*longKernel.Milliseconds())
	c.send("spin", 1, 1, 32, longKernel.Microseconds())
	if t.err == nil {
		wait.Sleep(t.ctx, longKernel/4)
	}
	return c, neighbour
}

func terminateIsSafe(t *trial) (bool, string) {
	c, neighbour := t.busyPair()
	began := time.Now()
	answer := t.mps("terminate_client", t.server(), strconv.Itoa(c.pid))
	took := time.Since(began).Round(time.Millisecond)
	if t.err == nil {
		c.signal(syscall.SIGKILL)
	}
	result := neighbour.receive()
	return answer == "0" && !result.failed(), fmt.Sprintf("it printed %q after %s; the neighbour: %s", answer, took, result)
}

func killHarms(t *trial) (held bool, saw string) {
	c, neighbour := t.busyPair()
	t.withoutMpsd(func() {
		c.signal(syscall.SIGKILL)
		result := neighbour.receive()
		held = result.failed()
		saw = fmt.Sprintf("in one try, the neighbour: %s; the server: %q", result, t.mps("get_server_status", t.server()))
	})
	return held, saw
}

func daemonDeath(t *trial) (held bool, saw string) {
	c := t.connect(t.book(t.shareSize()).launch)
	daemon, err := proc.Find(t.mpsd.pool.DaemonPID)
	t.ok(err)
	server, err := proc.Find(t.mpsd.pool.ServerPID)
	t.ok(err)
	t.withoutMpsd(func() {
		t.ok(daemon.Signal(syscall.SIGKILL))
		wait.Sleep(t.ctx, time.Second) // For the server to notice.
		result := c.try("alloc", 64)
		held = server.Alive() && !result.failed()
		saw = fmt.Sprintf("a second later, server alive %t; the client: %s", server.Alive(), result)
		stopClients(c)
	})
	t.eventually(func() bool { return !server.Alive() }) // mpsd replaces both.
	return held, saw
}

// faultBeside makes one client fault while another is at work, and returns what each was told.
func faultBeside(c, neighbour *client) (own, theirs reply) {
	neighbour.send("infer", smallBatch, longKernel.Milliseconds())
	wait.Sleep(c.t.ctx, longKernel/8)
	own = c.try("fault")
	if !own.failed() {
		c.t.skip("the illegal write caused no fault")
	}
	return own, neighbour.receive()
}

func faultSpreads(t *trial) (held bool, saw string) {
	s := t.book(t.bookable())
	c, neighbour, late := t.worker(s.launch), t.worker(s.launch), t.spawn(s.launch)
	t.withoutMpsd(func() {
		own, theirs := faultBeside(c, neighbour)
		state := t.mps("get_server_status", t.server())
		joined := late.tryContext()
		held = theirs.failed() && state == "FAULT" && joined.Code == cudaServerNotReady
		saw = fmt.Sprintf("the client: %s; the neighbour: %s; the server: %q; a new client: %s", own, theirs, state, joined)
		stopClients(c, neighbour, late)
	})
	return held, saw
}

func faultRecovery(t *trial) (bool, string) {
	c, neighbour := t.worker(t.book(t.shareSize()).launch), t.worker(t.book(t.shareSize()).launch)
	if t.err != nil {
		return false, ""
	}
	began := time.Now()
	faultBeside(c, neighbour)
	// The kit ends neither client: if they keep the server in FAULT, that is for mpsd to do.
	t.eventually(func() bool { return !c.alive() && !neighbour.alive() })
	if !t.ok(t.awaitMpsd(t.ctx)) {
		return false, ""
	}
	held, saw := t.works(t.book(t.shareSize()).launch)
	return held, fmt.Sprintf("client ended %t, neighbour ended %t; a new client after %s: %s",
		!c.alive(), !neighbour.alive(), time.Since(began).Round(time.Second), saw)
}
