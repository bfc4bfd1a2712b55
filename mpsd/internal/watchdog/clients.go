package watchdog

import (
	"cmp"
	"fmt"
	"slices"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/placement"
)

// slots is the use of the shared server's client slots on a GPU. A booking includes one, and a share may use more while they are free.
type slots struct {
	limit, used int
	byShare     map[ShareID]int
	// reserved counts the shares that have no client.
	reserved int
}

func (m *measurement) slots(processes []Process) slots {
	s := slots{limit: placement.ClientLimit(m.view.Driver), byShare: map[ShareID]int{}}
	for _, p := range processes {
		if p.Use.Client && (p.Owner == nil || !m.ownServer[p.Owner.Share]) {
			s.used++
			if p.Owner != nil {
				s.byShare[p.Owner.Share]++
			}
		}
	}
	for share := range m.booked {
		if s.byShare[share] == 0 && !m.ownServer[share] {
			s.reserved++
		}
	}
	return s
}

// slotsNow also counts the slots that dead clients have yet to give up.
func (m *measurement) slotsNow() slots {
	s := m.slots(m.processes)
	s.used += m.slots(m.exited).used
	return s
}

// lacking is how many shares would find no slot.
func (s slots) lacking() int { return min(max(s.used+s.reserved-s.limit, 0), s.reserved) }

// pickForSlot returns the newest client of the share that has most, if some share would find no slot. No share loses its last.
func (m *measurement) pickForSlot(processes []Process) (victim, bool) {
	s := m.slots(processes)
	if s.lacking() == 0 {
		return victim{}, false
	}
	extra := slices.DeleteFunc(slices.Clone(processes), func(p Process) bool {
		return !p.Use.Client || p.unkillable || p.Owner == nil || s.byShare[p.Owner.Share] < 2
	})
	if len(extra) == 0 {
		return victim{}, false
	}
	p := slices.MaxFunc(extra, func(a, b Process) int {
		return cmp.Or(cmp.Compare(s.byShare[a.Owner.Share], s.byShare[b.Owner.Share]), byAge(a, b))
	})
	return victim{Process: p, cause: api.CauseClients, why: fmt.Sprintf(
		"its share has %d of the %d MPS clients that %s takes, which leaves none for another share there; run fewer CUDA processes",
		s.byShare[p.Owner.Share], s.limit, m.gpu.Name(m.gpu.Index))}, true
}
