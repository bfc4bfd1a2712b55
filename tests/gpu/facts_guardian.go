package main

import (
	"fmt"
	"slices"
	"strconv"
	"syscall"
	"time"

	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/internal/wait"
)

// guardianFacts are what the guardian takes a real client to be like. None of them ends a client that has work queued.
var guardianFacts = facts(
	probe{name: "guardian-copies", claim: "The guardian copies each of a client's devices and connected sockets.", run: guardianCopies},
	probe{name: "unguarded-time", claim: "The guardian has a client within 250ms of its context.", run: unguardedTime},
	probe{name: "release-frees", claim: "A released context is freed while copies are held.", run: releaseFrees},
	probe{name: "exit-keeps", claim: "A context that is not released at exit stays while copies are held.", run: exitKeeps},
	probe{name: "pytorch-exit-frees", claim: "PyTorch's ordinary exit frees its context while copies are held.", run: torchExitFrees},
	probe{name: "terminate-frees", claim: "After terminate_client and a kill, the memory is free within 2s.", run: terminateFrees},
	probe{name: "one-after-another", claim: "On a full and busy card, a script's programs each fill its share in turn.", run: oneAfterAnother},
)

const (
	longestUnguarded = 250 * time.Millisecond
	// teardownTime is well over the 0.7s in which an H200 freed a client's memory.
	teardownTime = 2 * time.Second
)

func guardianCopies(t *trial) (bool, string) {
	c := t.connect(t.book(t.shareSize()).launch)
	c.alsoInfers()
	copied, passedOver := c.awaitGuard(t.guardian())
	return len(copied) > 0 && !slices.ContainsFunc(passedOver, isNeeded),
		fmt.Sprintf("for pid %d it copied %s; it passed over %s", c.pid, describe(copied), describe(passedOver))
}

func unguardedTime(t *trial) (bool, string) {
	guardian, s := t.guardian(), t.book(t.shareSize(), "compute=10")
	var first, every []time.Duration
	for range 5 {
		c := t.connect(s.launch)
		began := time.Now()
		until := func(enough func(copied, passedOver []descriptor) bool) time.Duration {
			for t.err == nil && time.Since(began) < recopyTime && !enough(c.guardedBy(guardian)) {
				wait.Sleep(t.ctx, 2*time.Millisecond)
			}
			return time.Since(began).Round(time.Millisecond)
		}
		first = append(first, until(func(copied, _ []descriptor) bool { return len(copied) > 0 }))
		every = append(every, until(func(_, passedOver []descriptor) bool { return !slices.ContainsFunc(passedOver, isDevice) }))
	}
	return slices.Max(first) < longestUnguarded,
		fmt.Sprintf("its first copies came after %v, and it had every device after %v; the wait ends at %s", first, every, recopyTime)
}

// freedOnExit has an idle client exit while the kit holds copies of its descriptors.
func (c *client) freedOnExit(exit func()) (bool, string) {
	t := c.t
	if own, _ := find(t.nvml().MPS, c.pid); own.Used <= 0 {
		t.skip("NVML has no figure for the client")
	}
	defer c.hold(c.descriptors())()
	if t.err != nil {
		return false, ""
	}
	exit()
	if !c.endsWithin(waitTimeout) || !c.ProcessState.Success() {
		t.ok(fmt.Errorf("the client did not exit with status 0: %s", &c.stderr))
	}
	return t.awaitGone(c.pid, teardownTime)
}

func releaseFrees(t *trial) (bool, string) {
	c := t.connect(t.book(t.shareSize()).launch)
	c.must("alloc", 256)
	return c.freedOnExit(func() { stopClients(c) })
}

func exitKeeps(t *trial) (bool, string) {
	c := t.connect(t.book(t.shareSize()).launch)
	c.must("alloc", 256)
	freed, saw := c.freedOnExit(func() { c.send("exit") })
	return !freed, saw
}

func torchExitFrees(t *trial) (bool, string) {
	torch := t.findTorch()
	c := t.worker(torch.server(t.book(t.shareSize()).launch, 1))
	freed, saw := c.freedOnExit(func() { stopClients(c) })
	return freed, fmt.Sprintf("PyTorch %s: %s", torch.version, saw)
}

func terminateFrees(t *trial) (bool, string) {
	t.withoutGuardian() // mpsd has the guardian let go of a client that it terminates.
	c := t.connect(t.book(t.shareSize()).launch)
	c.must("alloc", 256)
	answer := t.mps("terminate_client", t.server(), strconv.Itoa(c.pid))
	_, alive := t.awaitGone(c.pid, teardownTime)
	if t.err == nil {
		c.signal(syscall.SIGKILL)
	}
	freed, dead := t.awaitGone(c.pid, teardownTime)
	return answer == "0" && freed, fmt.Sprintf("it printed %q; while the client lived, %s; after the kill, %s", answer, alive, dead)
}

func oneAfterAnother(t *trial) (bool, string) {
	half, endedBefore := t.bookable()/2, len(t.status().Ended)
	neighbour, l := t.connect(t.book(half, "compute=50").launch), t.book(half, "compute=50").launch
	kernels := neighbour.alsoInfers() != noKernels
	neighbour.must("fill", int64(half))
	if kernels {
		neighbour.send("infer", smallBatch, maxDuration.Milliseconds())
	}
	l.wrapper = []string{"/bin/sh", "-c", `"$@"; "$@"; "$@"; "$@"`, "sh"}
	script := t.spawn(l)
	var got []size.MiB
	for range 3 {
		var filled size.MiB
		if !script.tryContext().failed() {
			filled = script.must("fill", int64(half)).Filled
		}
		got = append(got, filled)
		script.must("exit") // The reply is the next program's first line.
	}
	ended := len(t.status().Ended) - endedBefore
	saw := fmt.Sprintf("of %s they got %v, and mpsd ended %d", half, got, ended)
	switch {
	case !kernels:
		t.skip("this driver runs no kernels; beside an idle neighbour, " + saw)
	case !neighbour.silentFor(time.Millisecond):
		t.skip(fmt.Sprintf("the neighbour finished first (%s); %s", neighbour.receive(), saw))
	default:
		neighbour.require(neighbour.receive())
	}
	return ended == 0 && got[0] >= half-contextAllowance && slices.Min(got) >= got[0]-4*gpuPage, saw
}
