package placement

import (
	"cmp"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
)

// findAny looks for a fit in three more ways, each quick where the others are slow.
func (prob *problem) findAny(steps int) outcome {
	prob.dropOddRoom()
	order := prob.hardestFirst()
	if prob.somePartOverflows(steps / 4) {
		return doesNotFit
	}
	if result := newSearch(prob, order, prob.byTightestFit, steps/4).run(); result != outOfSteps {
		return result
	}
	if result := newMarket(prob, steps/2).run(); result != outOfSteps {
		return result
	}
	return newFiller(prob, order, steps/2).run()
}

// dropOddRoom takes away the room that no sum of items can use, as when all are whole GiB. The
// bounds then see how little there is to spare.
func (prob *problem) dropOddRoom() {
	for gpu, free := range prob.free {
		var unit booking.Load
		for _, it := range prob.items {
			if it.need[gpu] > 0 {
				unit.Memory, unit.Compute = gcd(unit.Memory, it.need[gpu]), gcd(unit.Compute, it.compute)
			}
		}
		prob.free[gpu] = free.Minus(booking.Load{Memory: free.Memory % max(unit.Memory, 1), Compute: free.Compute % max(unit.Compute, 1)})
	}
}

func gcd[T ~int | ~int64](a, b T) T {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// hardestFirst orders the items by the part that they take of their GPUs' scarcer budget.
func (prob *problem) hardestFirst() []*item {
	weights := make(map[*item]int64, len(prob.items))
	for _, it := range prob.items {
		var room booking.Load
		for gpu, need := range it.need {
			if need > 0 {
				room = room.Plus(prob.free[gpu])
			}
		}
		weights[it] = partOf(it.leastLoad().Times(it.count), room)
	}
	order := slices.Clone(prob.items)
	slices.SortStableFunc(order, func(a, b *item) int { return cmp.Compare(weights[b], weights[a]) })
	return order
}

func (prob *problem) byTightestFit(it *item, gpu int, free booking.Load) int64 {
	return -partOf(it.loadOn(gpu), free)
}

// partOf is how much of some room a load takes, in millionths, summed over memory and compute.
func partOf(l booking.Load, room booking.Load) int64 {
	const million = 1 << 20
	return int64(l.Memory*million/max(room.Memory, 1)) + int64(l.Compute*million/max(room.Compute, 1))
}
