package watchdog

import (
	"cmp"
	"fmt"
	"slices"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/size"
)

// overrun is a share that uses more of a GPU than its booking and the slack.
type overrun struct {
	booked, used size.MiB
	// newest is its youngest process that holds memory there. It is unkillable only if those that can be killed are within the booking.
	newest Process
}

// overruns returns a GPU's overruns, furthest over first, and the sum of its shares: what an overrun uses, and what
// every other share booked, as their slack comes out of reserveMemory. A share whose use is not wholly known is never over.
func overruns(booked map[ShareID]size.MiB, processes []Process) (over []overrun, claimed size.MiB) {
	byShare := map[ShareID][]Process{}
	for _, p := range processes {
		if p.Owner != nil {
			byShare[p.Owner.Share] = append(byShare[p.Owner.Share], p)
		}
	}
	for share, memory := range booked {
		if _, running := byShare[share]; !running {
			claimed += memory
		}
	}
	// A privileged container can reach a GPU on which it has booked nothing.
	for share, own := range byShare {
		used, known := Total(own, In(share))
		if !known || used <= booked[share]+booking.Slack {
			claimed += booked[share]
			continue
		}
		claimed += used
		// A process that is slow to go is no reason to end siblings that keep to the booking.
		stuck, _ := Total(own, func(p Process) bool { return p.unkillable && !p.isServer })
		stuckIsCause := used-stuck <= booked[share]+booking.Slack
		own = slices.DeleteFunc(own, func(p Process) bool { return p.Use.Memory == 0 || p.isServer || p.unkillable != stuckIsCause })
		if i := slices.IndexFunc(own, func(p Process) bool { return p.inherited }); i >= 0 {
			own = own[i : i+1]
		}
		if len(own) > 0 {
			over = append(over, overrun{booked[share], used, slices.MaxFunc(own, byAge)})
		}
	}
	slices.SortFunc(over, func(a, b overrun) int {
		return cmp.Or(cmp.Compare(b.used-b.booked, a.used-a.booked), cmp.Compare(b.newest.Start, a.newest.Start))
	})
	return over, claimed
}

// mustAct reports whether a GPU's worst overrun is to be killed.
func mustAct(mode config.Enforcement, over []overrun, claimed, usable size.MiB) bool {
	return len(over) > 0 && (mode == config.Strict || mode == config.Protect && claimed > usable)
}

// isShort is mustAct for this GPU. Outsiders' memory counts too where there is a neighbour that could go short.
func (m *measurement) isShort(mode config.Enforcement, over []overrun, claimed size.MiB) bool {
	if len(m.booked) > 1 {
		outside, _ := Total(m.processes, isOutsider)
		claimed += outside
	}
	return mustAct(mode, over, claimed, m.capacity)
}

// pickForMemory returns the next process to kill for an overrun, if there is one.
func (m *measurement) pickForMemory(mode config.Enforcement, processes []Process) (victim, bool) {
	over, claimed := overruns(m.booked, processes)
	i := slices.IndexFunc(over, func(o overrun) bool { return !o.newest.unkillable || o.newest.inherited })
	if i < 0 || !m.isShort(mode, over, claimed) {
		return victim{}, false
	}
	rule := "other shares have booked that room"
	if mode == config.Strict {
		rule = "enforcement is strict"
	}
	return victim{Process: over[i].newest, cause: api.CauseOverrun, why: fmt.Sprintf(
		"its share uses %s of %s but booked %s, and %s; ask for more memory, or use less",
		over[i].used, m.gpu.Name(m.gpu.Index), over[i].booked, rule)}, true
}
