package placement

import (
	"cmp"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/internal/spelling"
)

// want is a request, read against this node's GPUs but not against its bookings.
type want struct {
	request.Request
	// count is how many GPUs it takes, with "all" worked out.
	count int
	// need is the memory that it takes on each GPU, or 0 on one that it can't have.
	need []size.MiB
}

func (w *want) loadOn(gpu int) booking.Load {
	return booking.Load{Memory: w.need[gpu], Compute: w.Compute, Shares: 1}
}

// readWants fills p.wants and p.groups, and refuses what no booking has any part in.
func (p *placer) readWants() *refusal.Error {
	p.groups = make([]int, len(p.gpus))
	first := map[string]int{}
	for i := range p.gpus {
		group := p.gpus[i].Pool
		if p.gpus[i].IsMIG() {
			group = "/MIG"
		}
		if _, seen := first[group]; !seen {
			first[group] = i
		}
		p.groups[i] = first[group]
	}
	var noSuchGPU *refusal.Error
	p.wants = make([]want, len(p.ask.Pod.Requests))
	for i, r := range p.ask.Pod.Requests {
		p.wants[i] = want{Request: r, count: r.GPUs, need: make([]size.MiB, len(p.gpus))}
		refused := p.readWant(&p.wants[i])
		if refused != nil && refused.Reason == refusal.InvalidRequest {
			return refused
		}
		noSuchGPU = cmp.Or(noSuchGPU, refused)
	}
	return noSuchGPU
}

// CheckMinimum refuses a pod with a share that is under minMemory on any node.
func CheckMinimum(ask Ask, minMemory size.MiB) error {
	for _, r := range ask.Pod.Requests {
		if refused := ask.checkMinimum(r, minMemory); refused != nil {
			return refused
		}
	}
	return nil
}

func (a Ask) checkMinimum(r request.Request, minMemory size.MiB) *refusal.Error {
	if r.Part.IsSet() || r.Memory >= minMemory {
		return nil
	}
	return refusal.New(refusal.InvalidRequest, "%s asks for %s, which is under minMemory; ask for at least %s", a.who(r), r.Memory, minMemory)
}

func (p *placer) readWant(w *want) *refusal.Error {
	if refused := p.ask.checkMinimum(w.Request, p.cfg.MinMemory); refused != nil {
		return refused
	}
	usable, unusable := p.matching(w)
	if w.GPUs == 0 {
		// The GPUs that the operator has kept back are no part of "all", unless they are named.
		unusable = slices.DeleteFunc(unusable, func(i int) bool {
			return p.gpus[i].UnusableCode == booking.NotSelected && len(w.UUIDs) == 0 && len(usable) > 0
		})
		w.count = max(len(usable)+len(unusable), 1)
	}
	if len(usable) < w.count {
		return p.tooFewMatch(w, usable, unusable)
	}
	if pinned, ok := p.ask.Pinned[w.Name]; ok {
		usable = slices.DeleteFunc(usable, func(i int) bool {
			return !slices.ContainsFunc(pinned, func(uuid string) bool { return strings.EqualFold(uuid, p.gpus[i].UUID) })
		})
		if len(pinned) != w.count || len(usable) != w.count {
			return refusal.New(refusal.NoSuchGPU, "%s, but was given %s (%s), of which it can use %d; create the pod again",
				p.asks(w), spelling.Count(len(pinned), "GPU"), spelling.Quote(strings.Join(pinned, ",")), len(usable))
		}
	}
	least := max(p.cfg.MinMemory, 1)
	tooSmall, enough := -1, 0
	for _, i := range usable {
		if need := w.MemoryOn(p.gpus[i].Usable); need >= least {
			w.need[i] = need
			enough++
		} else if tooSmall < 0 || p.gpus[i].Usable > p.gpus[tooSmall].Usable {
			tooSmall = i
		}
	}
	if enough < w.count {
		return refusal.New(refusal.InvalidRequest, "%s, which is %s on %s and under minMemory; ask for at least %s",
			p.asks(w), w.MemoryOn(p.gpus[tooSmall].Usable), p.name(tooSmall), least)
	}
	return nil
}

// matching returns the GPUs that the request's model and uuid allow.
func (p *placer) matching(w *want) (usable, unusable []int) {
	usable = make([]int, 0, len(p.gpus))
	var modelMatches bool
	for i := range p.gpus {
		g := &p.gpus[i]
		if i == 0 || g.Model != p.gpus[i-1].Model {
			modelMatches = w.MatchesModel(g.Model)
		}
		switch {
		case !modelMatches || !w.MatchesUUID(g.UUID):
		case g.Unusable != "":
			unusable = append(unusable, i)
		default:
			usable = append(usable, i)
		}
	}
	return usable, unusable
}

// candidates returns w.need, with 0 for each GPU that has no room for it, or has too few others
// beside it in its group; and how many GPUs that leaves.
func (p *placer) candidates(w *want, room []booking.Load) (need []size.MiB, n int) {
	need = make([]size.MiB, len(room))
	inGroup := make([]int, len(room))
	for i := range room {
		if w.need[i] > 0 && room[i].Holds(w.loadOn(i)) {
			need[i] = w.need[i]
			inGroup[p.groups[i]]++
		}
	}
	for i := range need {
		if inGroup[p.groups[i]] < w.count {
			need[i] = 0
		} else if need[i] > 0 {
			n++
		}
	}
	return need, n
}
