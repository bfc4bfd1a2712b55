package placement

import (
	"cmp"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/size"
)

// exceedsCapacity is the searches' bound. It reports whether these items are sure not to fit, as they
// need more of some budget than the GPUs can give them.
func exceedsCapacity(items []*item, free []booking.Load, quota size.MiB) bool {
	// For each GPU: the sum of the items that fit on it, and the least of them in each budget.
	fitting, smallest := make([]booking.Load, len(free)), slices.Clone(free)
	var demand, supply booking.Load
	for _, it := range items {
		candidates := 0
		for gpu := range free {
			if it.fitsOn(gpu, free) {
				candidates++
				fitting[gpu] = fitting[gpu].Plus(it.leastLoad())
				smallest[gpu].Memory = min(smallest[gpu].Memory, it.memory[gpu])
				smallest[gpu].Compute = min(smallest[gpu].Compute, it.compute[gpu])
			}
		}
		if candidates < it.count {
			return true
		}
		demand = demand.Plus(it.leastLoad().Times(it.count))
	}
	for gpu, sum := range fitting {
		if sum.Shares == 0 {
			continue
		}
		shares := min(free[gpu].Shares, sum.Shares, int(free[gpu].Memory/smallest[gpu].Memory))
		if smallest[gpu].Compute > 0 {
			shares = min(shares, free[gpu].Compute/smallest[gpu].Compute)
		}
		supply = supply.Plus(booking.Load{
			Memory: min(free[gpu].Memory, sum.Memory), Compute: min(free[gpu].Compute, sum.Compute), Shares: shares,
		})
	}
	return demand.Memory > quota || !supply.Holds(demand)
}

// largestExceedCapacity applies the bound to the largest few items in memory, and in compute. Small items weaken it.
func (prob problem) largestExceedCapacity() bool {
	byMemory := slices.SortedStableFunc(slices.Values(prob.items), func(a, b *item) int { return cmp.Compare(b.least, a.least) })
	byCompute := slices.SortedStableFunc(slices.Values(prob.items), func(a, b *item) int { return b.leastCompute - a.leastCompute })
	for i := range prob.items {
		if exceedsCapacity(byMemory[:i+1], prob.free, prob.quota) || exceedsCapacity(byCompute[:i+1], prob.free, prob.quota) {
			return true
		}
	}
	return false
}

// usableFree takes from each GPU what no sum of items can use, as when all are whole GiB. That tightens the bound.
func (prob problem) usableFree() []booking.Load {
	usable := make([]booking.Load, len(prob.free))
	for gpu, free := range prob.free {
		var unit booking.Load
		for _, it := range prob.items {
			if it.memory[gpu] > 0 {
				unit.Memory, unit.Compute = gcd(unit.Memory, it.memory[gpu]), gcd(unit.Compute, it.compute[gpu])
			}
		}
		usable[gpu] = free.Minus(booking.Load{Memory: free.Memory % max(unit.Memory, 1), Compute: free.Compute % max(unit.Compute, 1)})
	}
	return usable
}

func gcd[T ~int | ~int64](a, b T) T {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
