package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"
)

var (
	heldKillCheck = probe{name: "held-kill", run: heldKill,
		claim: "Without MPS, a killed client's queued kernels finish while the kit has copies of its descriptors."}
	guardianCheck = probe{name: "guardian", run: guardedKill,
		claim: "A killed client's queued kernels finish under mpsd's guardian, and its neighbour's answers stay right."}
)

const (
	// The queue is a second of work, which is well within the guardian's hold.
	queuedKernels = 100
	queuedKernel  = 10 * time.Millisecond
	// neighbourTime outlasts the hold, the teardown after it, and the canary that follows.
	neighbourTime = 7 * time.Second
	// recopyTime outlasts the guardian's longest interval between copies.
	recopyTime = 3 * time.Second
)

// tally is a file in which each of a client's queued kernels leaves its span.
type tally struct {
	*os.File
	c *client
}

// openTally also proves, with one kernel that is not counted, that the GPU can write there.
func (c *client) openTally() tally {
	fd := c.must("tally").FD
	c.must("queue", 1, 1000)
	c.must("memory")
	if c.t.err != nil {
		return tally{c: c}
	}
	file, err := os.Open(fmt.Sprintf("/proc/%d/fd/%d", c.pid, fd))
	ta := tally{file, c}
	if c.t.ok(err) && ta.finished() != 0 {
		c.t.ok(errors.New("a kernel's write to the host's memory did not arrive"))
	}
	return ta
}

func (ta tally) finished() int {
	const spanSize, endOffset = 32, 16
	spans, count := make([]byte, (1+queuedKernels)*spanSize), -1
	_, err := ta.ReadAt(spans, 0)
	ta.c.t.ok(err)
	for one := range slices.Chunk(spans, spanSize) {
		if binary.NativeEndian.Uint64(one[endOffset:]) != 0 {
			count++
		}
	}
	return count
}

// killAndCount kills a client that has queued its kernels, and reports whether all of them finished.
func (ta tally) killAndCount() (bool, string) {
	c := ta.c
	if c.t.err != nil {
		return false, ""
	}
	c.signal(syscall.SIGKILL)
	if !c.endsWithin(waitTimeout) {
		c.t.ok(errors.New("the client outlived SIGKILL"))
	}
	atDeath := ta.finished()
	// Not even a signal cuts this short: the copies must not be closed under running work.
	ctx, cancel := context.WithTimeout(context.Background(), 5*queuedKernels*queuedKernel)
	defer cancel()
	all := poll(ctx, func() bool { return ta.finished() == queuedKernels })
	if atDeath == queuedKernels {
		c.t.skip("the queue was empty by the time that the client had died")
	}
	return all, fmt.Sprintf("of %d kernels, %d had finished at its death, and %d in the end", queuedKernels, atDeath, ta.finished())
}

func heldKill(t *trial) (bool, string) {
	c := t.worker(t.bareLaunch())
	ta := c.openTally()
	defer ta.Close()
	c.must("queue", queuedKernels, queuedKernel.Microseconds())
	held := c.descriptors()
	defer c.hold(held)()
	all, saw := ta.killAndCount()
	t.heldKillPassed = all && t.err == nil
	return all, saw + "; the kit held " + describe(held)
}

func (t *trial) guardian() (pid int) {
	if !t.eventually(func() bool { pid = t.status().Guardian.PID; return pid != 0 }) {
		t.skip("mpsd has no guardian; see its log in " + t.out)
	}
	return pid
}

// awaitGuard gives the guardian the time to copy all that it is going to.
func (c *client) awaitGuard(guardian int) (copied, passedOver []descriptor) {
	ctx, cancel := context.WithTimeout(c.t.ctx, recopyTime)
	defer cancel()
	poll(ctx, func() bool {
		copied, passedOver = c.guardedBy(guardian)
		return c.t.err != nil || !slices.ContainsFunc(passedOver, isNeeded)
	})
	return copied, passedOver
}

func guardedKill(t *trial) (bool, string) {
	if !t.heldKillPassed {
		t.skip("it needs " + heldKillCheck.name + " to pass")
		return false, ""
	}
	c, neighbour := t.worker(t.book(t.shareSize(), "compute=50").launch), t.worker(t.book(t.shareSize(), "compute=50").launch)
	ta := c.openTally()
	defer ta.Close()
	guardian, endedBefore, server := t.guardian(), len(t.status().Ended), t.mpsd.pool.ServerPID
	if _, passedOver := c.awaitGuard(guardian); slices.ContainsFunc(passedOver, isDevice) {
		return false, "the client was not killed, as the guardian passed over " + describe(passedOver)
	}
	neighbour.send("infer", smallBatch, neighbourTime.Milliseconds())
	c.must("queue", queuedKernels, queuedKernel.Microseconds())

	// A kill is known to be harmless only while every device and connection stays open, so the kit stands in for any that is missing.
	_, missing := c.guardedBy(guardian)
	if slices.ContainsFunc(missing, isNeeded) { // The guardian may have been swapping its copies.
		_, missing = c.guardedBy(guardian)
	}
	missing = slices.DeleteFunc(missing, func(d descriptor) bool { return t.disruptive || !d.needed })
	release := c.hold(missing)
	all, saw := ta.killAndCount()
	release()

	theirs := neighbour.receive()
	freed, _ := t.awaitGone(c.pid, waitTimeout)
	if theirs.failed() {
		return false, fmt.Sprintf("%s; the neighbour: %s", saw, theirs)
	}
	newcomer := t.connect(t.book(t.shareSize()).launch).alsoInfers()
	t.ok(t.awaitMpsd(t.ctx))
	undisturbed := len(t.status().Ended) == endedBefore && t.mpsd.pool.ServerPID == server
	saw += fmt.Sprintf("; the neighbour had %d right answers, with a p99 of %.2fms; memory freed %t; same server and nobody ended %t; "+
		"a new client: %s", len(theirs.Latencies), summarise(theirs).P99, freed, undisturbed, newcomer)
	held := all && freed && undisturbed
	if held && len(missing) > 0 {
		t.skip(fmt.Sprintf("the kit held what the guardian passed over (%s), which -disruptive doesn't; with that, %s", describe(missing), saw))
	}
	return held, saw
}

// awaitGone reports whether NVML stopped giving a client any memory within the time, and describes that.
func (t *trial) awaitGone(pid int, within time.Duration) (gone bool, saw string) {
	ctx, cancel := context.WithTimeout(t.ctx, within)
	defer cancel()
	began := time.Now()
	var own nvmlProcess
	gone = poll(ctx, func() bool { own, _ = find(t.nvml().MPS, pid); return own.Used == 0 })
	if took := time.Since(began).Round(10 * time.Millisecond); gone {
		return true, fmt.Sprint("its memory was free within ", took)
	}
	return false, fmt.Sprintf("it still had %s after %s", own.Used, within)
}
