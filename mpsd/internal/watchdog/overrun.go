package watchdog

import (
	"cmp"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/size"
)

// overrun is a share that uses more of a GPU than its booking and the slack.
type overrun struct {
	booked, used size.MiB
	// newest is its youngest process that holds memory there.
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
		own = slices.DeleteFunc(own, func(p Process) bool { return p.Use.Memory == 0 })
		newest := slices.MaxFunc(own, func(a, b Process) int { return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.PID, b.PID)) })
		over = append(over, overrun{booked[share], used, newest})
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
