package placement

import (
	"cmp"
	"math"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/size"
)

// supply is what one GPU could be asked for.
type supply struct {
	// offered sums the items that fit on it, and smallest is the least of them in each budget.
	offered, smallest booking.Load
}

// overflows reports whether these items are sure not to fit, as they need more of some budget than
// the GPUs can give them. scratch has an entry for each GPU.
func overflows(items []*item, free []booking.Load, allowance size.MiB, scratch []supply) bool {
	clear(scratch)
	var demand booking.Load
	for _, it := range items {
		load, options := it.leastLoad(), 0
		for gpu, need := range it.need {
			if need == 0 || need > free[gpu].Memory || it.compute > free[gpu].Compute || free[gpu].Shares == 0 {
				continue
			}
			options++
			s := &scratch[gpu]
			if s.offered.Shares == 0 {
				s.smallest = it.loadOn(gpu)
			}
			s.smallest.Memory, s.smallest.Compute = min(s.smallest.Memory, need), min(s.smallest.Compute, it.compute)
			s.offered = s.offered.Plus(load)
		}
		if options < it.count {
			return true
		}
		demand = demand.Plus(load.Times(it.count))
	}
	var total booking.Load
	for gpu, s := range scratch {
		if s.offered.Shares == 0 {
			continue
		}
		shares := min(free[gpu].Shares, s.offered.Shares, int(free[gpu].Memory/s.smallest.Memory))
		if s.smallest.Compute > 0 {
			shares = min(shares, free[gpu].Compute/s.smallest.Compute)
		}
		total = total.Plus(booking.Load{
			Memory: min(free[gpu].Memory, s.offered.Memory), Compute: min(free[gpu].Compute, s.offered.Compute), Shares: shares,
		})
	}
	return demand.Memory > allowance || !total.Holds(demand)
}

// crowds reports whether these items are sure not to fit because some leave no room for another
// beside them, and so use up a whole GPU each. supplies is what overflows left in its scratch.
func crowds(items []*item, free []booking.Load, supplies []supply) bool {
	var spare booking.Load
	for gpu, s := range supplies {
		if s.offered.Shares > 0 {
			spare = spare.Plus(free[gpu])
		}
	}
	for _, it := range items {
		least := booking.Load{Memory: size.Max, Compute: math.MaxInt32}
		for gpu := range free {
			if !it.fitsOn(gpu, free) {
				continue
			}
			uses := it.loadOn(gpu)
			if !free[gpu].Minus(uses).Holds(supplies[gpu].smallest) {
				uses = free[gpu]
			}
			least.Memory, least.Compute = min(least.Memory, uses.Memory), min(least.Compute, uses.Compute)
		}
		spare = spare.Minus(least.Times(it.count))
	}
	return !spare.Holds(booking.Load{})
}

// somePartOverflows looks for a few items that are sure not to fit, which the others hide from
// overflows: the largest in memory, the largest in compute, or those that are bound to the same GPUs.
func (prob *problem) somePartOverflows(steps int) bool {
	scratch := make([]supply, len(prob.free))
	check := func(part []*item) bool {
		steps -= (len(part) + 2) * len(prob.free)
		return steps > 0 && (overflows(part, prob.free, prob.allowance, scratch) || crowds(part, prob.free, scratch))
	}
	byMemory, byCompute := slices.Clone(prob.items), slices.Clone(prob.items)
	slices.SortStableFunc(byMemory, func(a, b *item) int { return cmp.Compare(b.least, a.least) })
	slices.SortStableFunc(byCompute, func(a, b *item) int { return cmp.Compare(b.compute, a.compute) })
	var scopes []*item
	for i, it := range prob.items {
		if check(byMemory[:i+1]) || check(byCompute[:i+1]) {
			return true
		}
		steps -= len(scopes)
		if steps < 0 || slices.ContainsFunc(scopes, func(s *item) bool { return s.candidates == it.candidates && s.isWithin(it) }) {
			continue
		}
		scopes = append(scopes, it)
		if check(slices.DeleteFunc(slices.Clone(prob.items), func(other *item) bool { return !other.isWithin(it) })) {
			return true
		}
	}
	return false
}

// isWithin reports whether the other item could have every GPU that this one could.
func (it *item) isWithin(other *item) bool {
	for gpu, need := range it.need {
		if need > 0 && other.need[gpu] == 0 {
			return false
		}
	}
	return true
}
