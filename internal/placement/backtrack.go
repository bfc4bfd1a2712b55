package placement

import (
	"cmp"
	"slices"

	"mpshare.dev/mpshare/internal/size"
)

// backtracker is best-fit decreasing, or worst-fit decreasing for spread, with backtracking. It prunes
// only choices that are sure to fail, so the first assignment that it finds is the policy's favourite.
type backtracker struct {
	// The problem's free and quota follow the choices.
	problem
	spread   bool
	steps    int
	classes  []int
	assigned assignment
	// ruledOut has, for each item, the GPUs on which it is known to lead nowhere. Identical items
	// have one list in common: what fails for one fails for the others.
	ruledOut [][]bool
}

func backtrack(prob problem, spread bool, steps int) (assignment, outcome) {
	prob.free = slices.Clone(prob.free)
	b := backtracker{problem: prob, spread: spread, steps: steps, classes: prob.classes(), assigned: make(assignment, len(prob.items))}
	for i, it := range prob.items {
		if i > 0 && largestFirst(it, prob.items[i-1]) == 0 {
			b.ruledOut = append(b.ruledOut, b.ruledOut[i-1])
		} else {
			b.ruledOut = append(b.ruledOut, make([]bool, len(prob.free)))
		}
	}
	found := b.place(0)
	return b.assigned, outcomeOf(found, b.steps)
}

// place places the items from this depth on.
func (b *backtracker) place(depth int) bool {
	rest := b.items[depth:]
	if len(rest) == 0 {
		return true
	}
	b.steps -= (len(rest) + 3) * len(b.free)
	if b.steps < 0 || exceedsCapacity(rest, b.free, b.quota) {
		return false
	}
	var candidates []int
	for gpu := range b.free {
		if !b.ruledOut[depth][gpu] && rest[0].fitsOn(gpu, b.free) {
			candidates = append(candidates, gpu)
		}
	}
	slices.SortStableFunc(candidates, func(x, y int) int {
		if b.spread {
			x, y = y, x
		}
		return cmp.Compare(b.free[x].Memory, b.free[y].Memory)
	})
	b.steps -= 4 * len(candidates)
	found := b.choose(depth, candidates, rest[0].count)
	for _, gpu := range candidates {
		b.ruledOut[depth][gpu] = false
	}
	return found
}

// choose gives the item at this depth as many more GPUs as it is missing, and goes on to the next item.
func (b *backtracker) choose(depth int, candidates []int, missing int) bool {
	if missing == 0 {
		return b.place(depth + 1)
	}
	it := b.items[depth]
	chosen := b.assigned[it.index]
	for i, gpu := range candidates[:max(len(candidates)-missing+1, 0)] {
		b.steps -= i + 4
		if b.steps < 0 {
			return false
		}
		if len(chosen) > 0 && b.groups[gpu] != b.groups[chosen[0]] {
			continue
		}
		load := it.loadOn(gpu)
		equivalentTried := slices.ContainsFunc(candidates[:i], func(tried int) bool {
			return b.classes[tried] == b.classes[gpu] && b.free[tried] == b.free[gpu]
		})
		if !equivalentTried && load.Memory+it.least*size.MiB(missing-1) <= b.quota {
			b.assigned[it.index], b.free[gpu], b.quota = append(chosen, gpu), b.free[gpu].Minus(load), b.quota-load.Memory
			if b.choose(depth, candidates[i+1:], missing-1) {
				return true
			}
			b.assigned[it.index], b.free[gpu], b.quota = chosen, b.free[gpu].Plus(load), b.quota+load.Memory
		}
		if len(chosen) == 0 {
			b.ruledOut[depth][gpu] = true
		}
	}
	return false
}
