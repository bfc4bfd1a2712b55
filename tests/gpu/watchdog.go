package main

import (
	"fmt"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/size"
)

// watchdogChecks are the promises about memory that MPS doesn't keep by itself.
var watchdogChecks = []probe{
	{name: "full-gpu", claim: "Two halves can both be filled, with nobody ended, and a third share is refused.", run: fullGPU},
	{name: "watchdog-unset", claim: "A process that unsets its limit is ended, and told why, once the room is booked.", run: watchdogUnset},
	{name: "watchdog-several", claim: "Processes that together pass their share are ended, newest first.", run: watchdogSeveral},
}

// fullGPU passes only if the watchdog allows for NVML, which reads over the limit of a client that has filled it.
func fullGPU(t *trial) (bool, string) {
	half, killsBefore := t.bookable()/2, len(t.status().Ended)
	first, second := t.book(half), t.book(half)
	a, b := t.connect(first.launch), t.connect(second.launch)
	_, third := t.tryBook("memory=512Mi")
	gotA, gotB := a.must("fill", int64(half)).Filled, b.must("fill", int64(half)).Filled
	usedA, seenA := first.awaitUse(atLeast(gotA))
	usedB, seenB := second.awaitUse(atLeast(gotB))
	b.must("free")
	if seenB { // By the poll that sees this, the watchdog has judged the full GPU.
		second.awaitUse(func(now size.MiB) bool { return now < usedB })
	}
	a.must("memory")
	b.must("memory")
	kills := len(t.status().Ended) - killsBefore

	filled := gotA >= half-contextAllowance && gotB >= gotA-4*gpuPage
	withinSlack := seenA && seenB && max(usedA, usedB) <= half+booking.Slack
	refused := third != nil && refusal.From(third).Reason == refusal.NoCapacity
	return filled && withinSlack && refused && kills == 0,
		fmt.Sprintf("of %s each, they got %s and %s; mpsd counted %s and %s, and ended %d; a third: %v",
			half, gotA, gotB, usedA, usedB, kills, third)
}

// bookable is all that can be booked on the GPU while it has no share.
func (t *trial) bookable() size.MiB {
	t.ok(t.awaitMpsd(t.ctx))
	return t.mpsd.gpu.Usable - t.mpsd.gpu.Foreign
}

// awaitOverrun waits until mpsd has seen a share use this much, without which the watchdog can do nothing.
func (s *share) awaitOverrun(least size.MiB) size.MiB {
	used, seen := s.awaitUse(atLeast(least))
	if !seen {
		s.t.ok(fmt.Errorf("the share holds %s, but mpsd counts %s; see use-reported", least, used))
	}
	return used
}

func watchdogUnset(t *trial) (bool, string) {
	unit, rest := t.shareSize(), t.bookable()-2*t.shareSize()
	bystander, s := t.connect(t.book(unit).launch), t.book(unit)
	bystander.must("alloc", int64(unit/2))
	greedy := t.connect(s.with(envLimit, ""))
	greedy.must("alloc", int64(2*unit))
	used := s.awaitOverrun(2 * unit)
	// It lives through a whole poll while the overrun harms nobody.
	greedy.must("alloc", 64)
	used = s.awaitOverrun(used + 64)

	owner := t.book(rest)
	ended := t.eventually(func() bool { return !greedy.alive() })
	if !ended {
		return false, fmt.Sprintf("it still holds %s on a booking of %s", used, unit)
	}
	got := t.connect(owner.launch).must("fill", int64(rest)).Filled
	bystander.must("memory")
	killed := func(e api.KillEvent) bool { return e.PID == greedy.pid && e.Cause == api.CauseOverrun }
	recorded := t.eventually(func() bool { return slices.ContainsFunc(t.status().Ended, killed) })
	told := greedy.stderr.String()
	return recorded && strings.Contains(told, string(api.CauseOverrun)) && got >= rest-contextAllowance,
		fmt.Sprintf("it held %s on a booking of %s, and was told %q; the owner then got %s of %s; the bystander: %s",
			used, unit, told, got, rest, bystander.alsoInfers())
}

func watchdogSeveral(t *trial) (bool, string) {
	unit, rest := t.shareSize(), t.bookable()-t.shareSize()
	s := t.book(unit)
	clients := []*client{t.connect(s.launch), t.connect(s.launch), t.connect(s.launch)}
	together(clients, "alloc", int64(unit/2))
	before := s.awaitOverrun(3 * (unit / 2))
	t.book(rest)
	after, within := s.awaitUse(func(used size.MiB) bool { return used <= unit })
	newestEnded := within && t.eventually(func() bool { return !clients[2].alive() })
	clients[0].must("memory")
	return newestEnded,
		fmt.Sprintf("three held %s on a booking of %s, then %s; the oldest: %s", before, unit, after, clients[0].alsoInfers())
}
