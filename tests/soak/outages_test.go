//go:build node

package soak

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// uptimeStep is what /proc/uptime rounds down to, so a witness can date an effect before its cause.
const uptimeStep = 10 * time.Millisecond

// uptime is the clock that the witnesses read from /proc/uptime.
func uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // Every kernel has this clock.
	return time.Duration(now.Nano())
}

// effect is what a fault does to the node. Each check names the effects that excuse it.
type effect string

const (
	mpsdDown    effect = "mpsd dead or frozen"
	pluginDown  effect = "the plugin or containerd dead or frozen"
	mpsKilled   effect = "MPS killed"
	mpsFrozen   effect = "MPS frozen"
	mpsRemoved  effect = "MPS's sockets removed"
	stateBroken effect = "the state folder full or removed"
)

func nvmlBroken(gpu int) effect { return effect(fmt.Sprintf("NVML hung or failing on GPU %d", gpu)) }

// outage lasts from just before a fault until the part that it broke works again.
type outage struct {
	fault    string
	effects  []effect
	from, to time.Duration
}

const ongoing = time.Duration(math.MaxInt64)

// outages is the record of what the soak has done to the node.
type outages struct {
	mu  sync.Mutex
	all []outage
}

func (o *outages) begin(fault string, effects ...effect) (end func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	i := len(o.all)
	o.all = append(o.all, outage{fault, effects, uptime(), ongoing})
	return func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.all[i].to = uptime()
	}
}

// between returns the outages with one of these effects that overlap a time, oldest first. With no effects, any will do.
func (o *outages) between(from, to time.Duration, effects ...effect) (found []outage) {
	o.mu.Lock()
	defer o.mu.Unlock()
	wanted := func(e effect) bool { return slices.Contains(effects, e) }
	for _, outage := range o.all {
		if outage.from <= to && outage.to >= from && (len(effects) == 0 || slices.ContainsFunc(outage.effects, wanted)) {
			found = append(found, outage)
		}
	}
	return found
}

// longestWithout returns the longest part of a time in which there was no outage with one of these effects.
func (o *outages) longestWithout(from, to time.Duration, effects ...effect) (longest time.Duration) {
	for _, outage := range o.between(from, to, effects...) {
		longest, from = max(longest, outage.from-from), max(from, outage.to)
	}
	return max(longest, to-from)
}

// history lists the faults that led up to a failure.
func (o *outages) history(failedAt time.Duration) string {
	var text strings.Builder
	fmt.Fprintf(&text, "at %s; the faults, in seconds from then:", time.Now().Add(failedAt-uptime()).Format("15:04:05.00"))
	for _, outage := range o.between(failedAt-20*time.Second, failedAt+time.Second) {
		fmt.Fprintf(&text, "\n  %+.1f %s", (outage.from - failedAt).Seconds(), outage.fault)
		if outage.to != ongoing {
			fmt.Fprintf(&text, ", until %+.1f", (outage.to - failedAt).Seconds())
		}
	}
	return text.String()
}
