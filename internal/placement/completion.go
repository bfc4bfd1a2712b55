package placement

import (
	"cmp"
	"encoding/binary"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
)

// completer is bin completion: it fills one GPU after another, where backtracker places one item after
// another. When a pod leaves little to spare, few sets of items fill a GPU well enough, so it ends much sooner.
type completer struct {
	// The problem's items are copies, whose counts go down as they get GPUs. Its free is zero for the GPUs that are done.
	problem
	// gpus has the fullest first.
	gpus     []int
	steps    int
	classes  []int
	assigned assignment
	// visited has the states that have been tried. Many ways to fill the first GPUs leave the same one.
	visited map[string]bool
}

// bin is the GPU that is being filled.
type bin struct {
	// index is its place in completer.gpus.
	index, gpu int
	candidates []candidate
}

// candidate is an item that may go in a bin.
type candidate struct {
	*item
	// required is set if leaving it out can't lead to a fit that taking it wouldn't.
	required bool
	// dominant is set if it is never worse off here than on a later GPU.
	dominant bool
	// duplicate is set if it is just like the candidate before.
	duplicate bool
	// rest sums this candidate and those after it.
	rest booking.Load
}

func completeBins(prob problem, steps int) (assignment, outcome) {
	prob.free = prob.usableFree()
	if prob.largestExceedCapacity() {
		return nil, doesNotFit
	}
	prob.items = prob.hardestFirst()
	c := completer{
		problem: prob, steps: steps, classes: prob.classes(), assigned: make(assignment, len(prob.items)), visited: map[string]bool{},
	}
	for gpu := range c.free {
		if slices.ContainsFunc(c.items, func(it *item) bool { return it.fitsOn(gpu, c.free) }) {
			c.gpus = append(c.gpus, gpu)
		}
	}
	slices.SortStableFunc(c.gpus, func(a, b int) int { return cmp.Compare(c.free[a].Memory, c.free[b].Memory) })
	found := c.fill(0)
	return c.assigned, outcomeOf(found, c.steps)
}

// hardestFirst copies the items, and sorts them by the part that they take of their GPUs' memory and compute.
func (prob problem) hardestFirst() []*item {
	var items []*item
	weights := make([]int64, len(prob.items))
	for _, it := range prob.items {
		var free booking.Load
		for gpu, memory := range it.memory {
			if memory > 0 {
				free = free.Plus(prob.free[gpu])
			}
		}
		const scale = 1 << 20
		load := it.leastLoad().Times(it.count * scale)
		weights[it.index] = int64(load.Memory/max(free.Memory, 1)) + int64(load.Compute/max(free.Compute, 1))
		items = append(items, new(*it))
	}
	slices.SortStableFunc(items, func(a, b *item) int { return cmp.Compare(weights[b.index], weights[a.index]) })
	return items
}

// fill fills the GPUs from this index on.
func (c *completer) fill(index int) bool {
	c.steps -= 2*len(c.items) + 20
	state := c.state(index)
	if c.visited[state] {
		return false
	}
	c.visited[state] = true
	waiting := slices.DeleteFunc(slices.Clone(c.items), func(it *item) bool { return it.count == 0 })
	if len(waiting) == 0 {
		return true
	}
	c.steps -= 2 * (len(waiting) + 2) * len(c.free)
	if index == len(c.gpus) || c.steps < 0 || exceedsCapacity(waiting, c.free, c.quota) {
		return false
	}
	// This GPU has to take what the later ones have no room for.
	var excess booking.Load
	for _, it := range waiting {
		excess = excess.Plus(it.leastLoad().Times(it.count))
	}
	for _, later := range c.gpus[index+1:] {
		excess = excess.Minus(c.free[later])
	}
	b := c.newBin(index, waiting)
	free := c.free[b.gpu]
	c.free[b.gpu] = booking.Load{}
	found := c.add(&b, 0, free, excess)
	c.free[b.gpu] = free
	return found
}

// state encodes all that bears on filling the GPUs from this index on.
func (c *completer) state(index int) string {
	state := binary.AppendVarint(nil, int64(index))
	if c.hasQuota() {
		state = binary.AppendVarint(state, int64(c.quota))
	}
	for _, it := range c.items {
		state = binary.AppendVarint(state, int64(it.count))
		if chosen := c.assigned[it.index]; it.count > 0 && len(chosen) > 0 {
			state = binary.AppendVarint(state, int64(c.groups[chosen[0]]))
		}
	}
	return string(state)
}

func (c *completer) hasQuota() bool { return c.quota < noQuota/2 }

func (c *completer) newBin(index int, waiting []*item) bin {
	b := bin{index: index, gpu: c.gpus[index]}
	for _, it := range waiting {
		chosen := c.assigned[it.index]
		if !it.fitsOn(b.gpu, c.free) || (len(chosen) > 0 && c.groups[chosen[0]] != c.groups[b.gpu]) {
			continue
		}
		later, allEquivalent := 0, true
		for _, gpu := range c.gpus[index+1:] {
			if it.fitsOn(gpu, c.free) {
				later++
				allEquivalent = allEquivalent && c.classes[gpu] == c.classes[b.gpu] && c.free[gpu] == c.free[b.gpu]
			}
		}
		next := candidate{
			item:     it,
			required: later < it.count || (allEquivalent && len(b.candidates) == 0),
			dominant: (it.count == 1 || len(chosen) > 0) && (!c.hasQuota() || it.memory[b.gpu] == it.least),
		}
		if n := len(b.candidates); n > 0 {
			// Both are candidates, so if they have GPUs, those are in this one's group.
			before := b.candidates[n-1].item
			next.duplicate = len(c.assigned[before.index]) == len(chosen) && largestFirst(before, it) == 0
		}
		b.candidates = append(b.candidates, next)
	}
	var rest booking.Load
	for i := range slices.Backward(b.candidates) {
		rest = rest.Plus(b.candidates[i].leastLoad())
		b.candidates[i].rest = rest
	}
	return b
}

// add puts candidates, from this one on, in the bin, and goes on to the next GPU.
func (c *completer) add(b *bin, from int, free, excess booking.Load) bool {
	for i, it := range b.candidates[from:] {
		c.steps--
		if c.steps < 0 || !it.rest.Holds(excess) {
			return false
		}
		if load := it.loadOn(b.gpu); free.Holds(load) && load.Memory <= c.quota && (i == 0 || !it.duplicate) {
			c.steps -= 2
			chosen := c.assigned[it.index]
			c.assigned[it.index], it.count, c.quota = append(chosen, b.gpu), it.count-1, c.quota-load.Memory
			if c.add(b, from+i+1, free.Minus(load), excess.Minus(it.leastLoad())) {
				return true
			}
			c.assigned[it.index], it.count, c.quota = chosen, it.count+1, c.quota+load.Memory
		}
		if it.required {
			return false
		}
	}
	if !(booking.Load{}).Holds(excess) {
		return false
	}
	c.steps -= len(b.candidates)
	// If a candidate that was left out still fits, the fuller bin has been tried.
	dominated := slices.ContainsFunc(b.candidates, func(it candidate) bool {
		return it.dominant && free.Holds(it.loadOn(b.gpu)) && !slices.Contains(c.assigned[it.index], b.gpu)
	})
	return !dominated && c.fill(b.index+1)
}
