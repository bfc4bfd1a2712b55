package placement

import (
	"fmt"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/internal/spelling"
)

// who names the owner of a share.
func (a Ask) who(r request.Request) string {
	if r.Name != "" {
		return "container " + spelling.Quote(r.Name)
	}
	// The container at hand may be one with a share of its own.
	if name, _ := a.Pod.ShareOf(a.Container, nil); a.Container != "" && name == "" {
		return "container " + spelling.Quote(a.Container)
	}
	if a.Capped {
		return "the pod"
	}
	return "the container"
}

func (p *placer) name(gpu int) string { return p.gpus[gpu].Name(p.gpus[gpu].Index) }

// asks says what one share asks for: container "app" asks for 8192Mi on 1 GPU.
func (p *placer) asks(w *want) string {
	amount := w.Memory.String()
	if w.Part.IsSet() {
		amount = w.Part.String() + " of the memory"
		if needs := slices.Compact(slices.DeleteFunc(slices.Clone(w.need), func(m size.MiB) bool { return m == 0 })); len(needs) == 1 {
			amount = needs[0].String()
		}
	}
	if w.Compute > 0 {
		amount += fmt.Sprintf(" and compute %d", w.Compute)
	}
	where := spelling.Count(w.GPUs, "GPU")
	if w.GPUs == 0 {
		where = "all GPUs"
	}
	if len(w.Models) > 0 {
		where += " of model " + spelling.Quote(strings.Join(w.Models, ", "))
	}
	if len(w.UUIDs) > 0 {
		where += " with uuid " + some(w.UUIDs)
	}
	return fmt.Sprintf("%s asks for %s on %s", p.ask.who(w.Request), amount, where)
}

// podAsks says what the whole pod asks for.
func (p *placer) podAsks() string {
	if len(p.wants) == 1 {
		return p.asks(&p.wants[0])
	}
	total := p.leastTotal()
	amount := total.Memory.String()
	if total.Compute > 0 {
		amount += fmt.Sprintf(" and compute %d", total.Compute)
	}
	return fmt.Sprintf("the pod's %d shares ask for %s in all", len(p.wants), amount)
}

// leastTotal is what the pod takes if each share gets the GPUs on which it is smallest.
func (p *placer) leastTotal() booking.Load {
	var total booking.Load
	for _, w := range p.wants {
		needs := slices.DeleteFunc(slices.Clone(w.need), func(m size.MiB) bool { return m == 0 })
		slices.Sort(needs)
		for _, need := range needs[:w.count] {
			total = total.Plus(booking.Load{Memory: need, Compute: w.Compute, Shares: 1})
		}
	}
	return total
}

// some lists the first few items, so that a message stays one readable line.
func some(items []string) string {
	const few = 4
	if len(items) > few {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:few], ", "), len(items)-few)
	}
	return strings.Join(items, ", ")
}

func (p *placer) tooFewMatch(w *want, usable, unusable []int) *refusal.Error {
	has := "this node has " + spelling.Count(len(usable), "usable GPU")
	if len(w.Models)+len(w.UUIDs) > 0 {
		has += " like that"
	}
	var details []string
	for _, gpu := range unusable {
		details = append(details, p.name(gpu)+": "+p.gpus[gpu].Unusable)
	}
	if len(details) > 0 {
		has += ", and can't use " + some(details)
	} else if len(w.Models)+len(w.UUIDs) > 0 && len(p.gpus) > 0 {
		for gpu := range p.gpus {
			details = append(details, p.name(gpu))
		}
		has += ", among " + some(details)
	}
	return refusal.New(refusal.NoSuchGPU, "%s; %s; change gpus, model or uuid, or use another node", p.asks(w), has)
}

func (p *placer) noSuchGPU(ideal scenario) *refusal.Error {
	room := p.room(ideal)
	if w := p.firstMisfit(room); w != nil {
		return refusal.New(refusal.NoSuchGPU, "%s; %s", p.asks(w), p.whyNever(w, room))
	}
	return refusal.New(refusal.NoSuchGPU, "%s, and don't fit together even on the empty node, where their GPUs have %s; "+
		"ask for less, or let containers that run in turn use the pod's share (%smemory), which is booked once",
		p.podAsks(), p.totalRoom(room), request.Prefix)
}

// firstMisfit returns a share that wouldn't fit even if it were the pod's only one.
func (p *placer) firstMisfit(room []booking.Load) *want {
	for i := range p.wants {
		if _, n := p.candidates(&p.wants[i], room); n == 0 {
			return &p.wants[i]
		}
	}
	return nil
}

func (p *placer) whyNever(w *want, room []booking.Load) string {
	roomy, short := p.split(w, room)
	switch {
	case len(roomy) >= w.count && slices.ContainsFunc(roomy, func(gpu int) bool { return p.gpus[gpu].IsMIG() }):
		return "one share can't mix MIG devices and whole cards; choose one kind with model or uuid, or ask for fewer"
	case len(roomy) >= w.count:
		return fmt.Sprintf("one share can't span pools, and this node has pools: %s; ask for fewer GPUs, or set pools: shared", p.cfg.Pools)
	case room[short].Compute < w.Compute:
		return fmt.Sprintf("a GPU here has compute %d; ask for less, or raise computeOvercommit", room[short].Compute)
	case len(roomy) > 0:
		return fmt.Sprintf("only %d can hold that, and the next largest is %s with %s usable; ask for less, or for fewer GPUs",
			len(roomy), p.name(short), room[short].Memory)
	}
	return fmt.Sprintf("the largest is %s with %s usable; ask for less, or use another node", p.name(short), room[short].Memory)
}

// split returns the share's GPUs that have room for it, and of the others the one with the most
// free memory, an open one if it can.
func (p *placer) split(w *want, room []booking.Load) (roomy []int, short int) {
	short = -1
	for gpu, need := range w.need {
		switch {
		case need == 0:
		case room[gpu].Holds(w.loadOn(gpu)):
			roomy = append(roomy, gpu)
		case short < 0 || room[gpu].Memory > room[short].Memory || (room[short].Memory == 0 && p.gpus[short].Closed != nil):
			short = gpu
		}
	}
	return roomy, short
}

// totalRoom sums the room on the GPUs that any share could have.
func (p *placer) totalRoom(room []booking.Load) string {
	var total booking.Load
	for gpu := range room {
		if slices.ContainsFunc(p.wants, func(w want) bool { return w.need[gpu] > 0 }) {
			total = total.Plus(room[gpu])
		}
	}
	return fmt.Sprintf("%s, compute %d and room for %s", total.Memory, total.Compute, spelling.Count(total.Shares, "share"))
}

func (p *placer) noCapacity(now scenario) *refusal.Error {
	room := p.room(now)
	w := p.firstMisfit(room)
	if w == nil {
		return refusal.New(refusal.NoCapacity, "%s, and don't fit together in what is free on their GPUs: %s; ask for less, or wait for other shares to end",
			p.podAsks(), p.totalRoom(room))
	}
	roomy, short := p.split(w, room)
	if len(roomy) >= w.count {
		return refusal.New(refusal.NoCapacity, "%s; %d have room, but not within one pool; ask for fewer, or wait for other shares to end", p.asks(w), len(roomy))
	}
	most := "the most free is"
	if len(roomy) > 0 {
		most = fmt.Sprintf("there is room on %d, and the most free on another is", len(roomy))
	}
	var aside string
	switch free, g := room[short], p.gpus[short]; {
	case g.Closed != nil:
		aside = ", which takes no new shares: " + g.Closed.Detail
	case free.Memory < w.need[short] && g.Foreign > 0:
		aside = fmt.Sprintf(", where processes outside any share hold %s", g.Foreign)
	case free.Memory < w.need[short]:
	case free.Shares == 0:
		aside = fmt.Sprintf(", but it has %d shares, which is MPS's limit", MaxShares)
	default:
		aside = fmt.Sprintf(", but it has only compute %d left", free.Compute)
	}
	return refusal.New(refusal.NoCapacity, "%s; %s %s, on %s%s", p.asks(w), most, room[short].Memory, p.name(short), aside)
}

func (p *placer) notAllowed(now scenario) *refusal.Error {
	namespace := spelling.Quote(p.ask.Namespace)
	rules, listed := p.ask.namespaceRules(p.cfg)
	if !listed {
		return refusal.New(refusal.NotAllowed, "%s; namespace %s may not ask on this node; add it to namespaces in mpshare's config", p.podAsks(), namespace)
	}
	takes := "the GPUs that have room would take more"
	if total := p.leastTotal().Memory; total > now.allowance {
		takes = "this would take " + total.String()
	}
	return refusal.New(refusal.NotAllowed, "%s; namespace %s has %s left of its cap of %s on this node, and %s; ask for less, or raise the cap",
		p.podAsks(), namespace, now.allowance, *rules.Memory, takes)
}
