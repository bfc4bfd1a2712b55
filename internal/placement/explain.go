package placement

import (
	"fmt"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/spelling"
)

// owner names the owner of a share.
func (a Ask) owner(r request.Request) string {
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

func (p *placer) gpuName(gpu int) string { return p.gpus[gpu].Name(p.gpus[gpu].Index) }

// describe says what one share asks for: container "app" asks for 8192Mi on 1 GPU.
func (p *placer) describe(r *nodeRequest) string {
	amount := r.Memory.String()
	if r.Part.IsSet() {
		amount = r.Part.String() + " of the memory"
		if amounts := slices.Compact(nonZero(r.memory)); len(amounts) == 1 {
			amount = amounts[0].String()
		}
	}
	switch least, most := r.computeRange(r.memory); {
	case r.CeilingOnly:
	case r.Proportional && least == most:
		amount += fmt.Sprintf(" and compute %d (proportional)", most)
	case r.Proportional:
		amount += " and proportional compute"
	case r.Compute > 0:
		amount += fmt.Sprintf(" and compute %d", r.Compute)
	}
	where := spelling.Count(r.GPUs, "GPU")
	if r.GPUs == 0 {
		where = "all GPUs"
	}
	if len(r.Models) > 0 {
		where += " of model " + spelling.Quote(strings.Join(r.Models, ", "))
	}
	if len(r.UUIDs) > 0 {
		where += " with uuid " + firstFew(r.UUIDs)
	}
	return fmt.Sprintf("%s asks for %s on %s", p.ask.owner(r.Request), amount, where)
}

// describePod says what the whole pod asks for.
func (p *placer) describePod() string {
	if len(p.requests) == 1 {
		return p.describe(p.requests[0])
	}
	total := p.leastTotal()
	amount := total.Memory.String()
	if total.Compute > 0 {
		amount += fmt.Sprintf(" and compute %d", total.Compute)
	}
	return fmt.Sprintf("the pod's %d shares ask for %s in all", len(p.requests), amount)
}

// leastTotal is what the pod takes if each share gets the GPUs on which it is smallest.
func (p *placer) leastTotal() booking.Load {
	var total booking.Load
	for _, r := range p.requests {
		amounts := nonZero(r.memory)
		slices.Sort(amounts)
		compute, _ := r.computeRange(r.memory)
		for _, memory := range amounts[:r.count] {
			total = total.Plus(booking.Load{Memory: memory, Compute: compute, Shares: 1})
		}
	}
	return total
}

// firstFew lists the first few items, so that a message stays one readable line.
func firstFew(items []string) string {
	const few = 4
	if len(items) > few {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:few], ", "), len(items)-few)
	}
	return strings.Join(items, ", ")
}

func (p *placer) tooFewMatch(r *nodeRequest, usable, unusable []int) *refusal.Error {
	has := "this node has " + spelling.Count(len(usable), "usable GPU")
	if len(r.Models)+len(r.UUIDs) > 0 {
		has += " like that"
	}
	var details []string
	for _, gpu := range unusable {
		details = append(details, p.gpuName(gpu)+": "+p.gpus[gpu].Unusable)
	}
	if len(details) > 0 {
		has += ", and can't use " + firstFew(details)
	} else if len(r.Models)+len(r.UUIDs) > 0 && len(p.gpus) > 0 {
		for gpu := range p.gpus {
			details = append(details, p.gpuName(gpu))
		}
		has += ", among " + firstFew(details)
	}
	return refusal.New(refusal.NoSuchGPU, "%s; %s; change gpus, model or uuid, or use another node", p.describe(r), has)
}

func (p *placer) noSuchGPU(ideal scenario) *refusal.Error {
	room := p.free(ideal)
	if r := p.firstUnplaceable(room); r != nil {
		return refusal.New(refusal.NoSuchGPU, "%s; %s", p.describe(r), p.whyNeverFits(r, room))
	}
	return refusal.New(refusal.NoSuchGPU, "%s, and don't fit together even on the empty node, where their GPUs have %s; "+
		"ask for less, or let containers that run in turn use the pod's share (%smemory), which is booked once",
		p.describePod(), p.describeFree(room), request.Prefix)
}

// firstUnplaceable returns a share that wouldn't fit even if it were the pod's only one.
func (p *placer) firstUnplaceable(room []booking.Load) *nodeRequest {
	for _, r := range p.requests {
		if len(nonZero(p.candidates(r, room))) == 0 {
			return r
		}
	}
	return nil
}

func (p *placer) whyNeverFits(r *nodeRequest, room []booking.Load) string {
	fitting, closest := p.partition(r, room)
	switch {
	case len(fitting) >= r.count && slices.ContainsFunc(fitting, func(gpu int) bool { return p.gpus[gpu].IsMIG() }):
		return "one share can't mix MIG devices and whole cards; choose one kind with model or uuid, or ask for fewer"
	case len(fitting) >= r.count:
		return fmt.Sprintf("one share can't span pools, and this node has pools: %s; ask for fewer GPUs, or set pools: shared", p.cfg.Pools)
	case room[closest].Compute < r.compute[closest]:
		return fmt.Sprintf("a GPU here has compute %d; ask for less, or raise computeOvercommit", room[closest].Compute)
	case len(fitting) > 0:
		return fmt.Sprintf("only %d can hold that, and the next largest is %s with %s usable; ask for less, or for fewer GPUs",
			len(fitting), p.gpuName(closest), room[closest].Memory)
	}
	return fmt.Sprintf("the largest is %s with %s usable; ask for less, or use another node", p.gpuName(closest), room[closest].Memory)
}

// describeFree sums the room on the GPUs that any share could have.
func (p *placer) describeFree(room []booking.Load) string {
	var total booking.Load
	for gpu := range room {
		if slices.ContainsFunc(p.requests, func(r *nodeRequest) bool { return r.memory[gpu] > 0 }) {
			total = total.Plus(room[gpu])
		}
	}
	return fmt.Sprintf("%s, compute %d and room for %s", total.Memory, total.Compute, spelling.Count(total.Shares, "share"))
}

func (p *placer) noCapacity(now scenario) *refusal.Error {
	room := p.free(now)
	r := p.firstUnplaceable(room)
	if r == nil {
		return refusal.New(refusal.NoCapacity, "%s, and don't fit together in what is free on their GPUs: %s; "+
			"ask for less, or wait for other shares to end", p.describePod(), p.describeFree(room))
	}
	fitting, closest := p.partition(r, room)
	if len(fitting) >= r.count {
		return refusal.New(refusal.NoCapacity, "%s; %d have room, but not within one pool; ask for fewer, or wait for other shares to end",
			p.describe(r), len(fitting))
	}
	most := "the most free is"
	if len(fitting) > 0 {
		most = fmt.Sprintf("there is room on %d, and the most free on another is", len(fitting))
	}
	var aside string
	switch free, g := room[closest], p.gpus[closest]; {
	case g.Closed != nil:
		aside = ", which takes no new shares: " + g.Closed.Detail
	case free.Memory < r.memory[closest] && g.Foreign > 0:
		aside = fmt.Sprintf(", where processes outside any share hold %s", g.Foreign)
	case free.Memory < r.memory[closest]:
	case free.Shares == 0 && g.Booked.Shares < MaxShares:
		aside = fmt.Sprintf(", but %d MPS clients run or are booked there, which is MPS's limit", g.Booked.Shares+g.ExtraClients)
	case free.Shares == 0:
		aside = fmt.Sprintf(", but it has %d shares, which is MPS's limit", MaxShares)
	default:
		aside = fmt.Sprintf(", but it has only compute %d left", free.Compute)
	}
	return refusal.New(refusal.NoCapacity, "%s; %s %s, on %s%s", p.describe(r), most, room[closest].Memory, p.gpuName(closest), aside)
}

func (p *placer) notAllowed(now scenario) *refusal.Error {
	namespace := spelling.Quote(p.ask.Namespace)
	rules, listed := p.ask.namespaceRules(p.cfg)
	if !listed {
		return refusal.New(refusal.NotAllowed, "%s; namespace %s may not ask on this node; add it to namespaces in mpshare's config",
			p.describePod(), namespace)
	}
	takes := "the GPUs that have room would take more"
	if total := p.leastTotal().Memory; total > now.quota {
		takes = "this would take " + total.String()
	}
	return refusal.New(refusal.NotAllowed, "%s; namespace %s has %s left of its cap of %s on this node, and %s; "+
		"ask for less, or raise the cap", p.describePod(), namespace, now.quota, *rules.Memory, takes)
}
