package placement

import (
	"cmp"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/size"
)

// A step is one share weighed against one GPU, or work of about that size. Steps are counted, not
// timed, so that a plan and a node agree.
const (
	// searchSteps is for placing a pod.
	searchSteps = 1_600_000
	// diagnosisSteps is for each of the questions that find a refusal's reason.
	diagnosisSteps = 200_000
)

type outcome int

const (
	doesNotFit outcome = iota
	fits
	outOfSteps
)

func outcomeOf(found bool, stepsLeft int) outcome {
	switch {
	case found:
		return fits
	case stepsLeft < 0:
		return outOfSteps
	}
	return doesNotFit
}

// problem is a vector bin packing problem: GPUs are the bins, and memory, compute and shares the dimensions.
type problem struct {
	// items are sorted by largestFirst.
	items []*item
	free  []booking.Load
	// groups is as in placer.
	groups []int
	// quota is the most memory that all items together may take.
	quota size.MiB
}

// item is a share that the search has to place.
type item struct {
	// index is its place in placer.requests, and in an assignment.
	index, count int
	// memory is 0 on the GPUs that it can't have. least and most are taken over the others, which are its candidates.
	memory      []size.MiB
	least, most size.MiB
	candidates  int
	// compute differs between GPUs only if it is proportional. leastCompute is taken over the candidates.
	compute      []int
	leastCompute int
}

// assignment has the GPUs of each of a pod's requests.
type assignment [][]int

func (it *item) loadOn(gpu int) booking.Load {
	return booking.Load{Memory: it.memory[gpu], Compute: it.compute[gpu], Shares: 1}
}

func (it *item) leastLoad() booking.Load {
	return booking.Load{Memory: it.least, Compute: it.leastCompute, Shares: 1}
}

func (it *item) fitsOn(gpu int, free []booking.Load) bool {
	return it.memory[gpu] > 0 && free[gpu].Holds(it.loadOn(gpu))
}

// largestFirst orders items by nothing but what they ask, so that containers' names don't count.
func largestFirst(a, b *item) int {
	return cmp.Or(
		cmp.Compare(b.most*size.MiB(b.count), a.most*size.MiB(a.count)),
		cmp.Compare(b.leastCompute*b.count, a.leastCompute*a.count),
		cmp.Compare(b.count, a.count),
		cmp.Compare(a.candidates, b.candidates),
		slices.Compare(b.memory, a.memory),
		slices.Compare(b.compute, a.compute),
	)
}

// solve assigns GPUs to the pod's requests. Backtracking finds the assignment that the operator's policy
// prefers, and settles nearly every pod at once. Where it runs out of steps, any assignment will do.
func (p *placer) solve(in scenario, steps int) (assignment, outcome) {
	prob, ok := p.newProblem(in)
	if !ok {
		return nil, doesNotFit
	}
	if assigned, result := backtrack(prob, p.cfg.Placement == config.Spread, steps/6); result != outOfSteps {
		return assigned, result
	}
	return completeBins(prob, steps-steps/6)
}

// newProblem reports false if some request has too few GPUs even by itself.
func (p *placer) newProblem(in scenario) (problem, bool) {
	prob := problem{free: p.free(in), groups: p.groups, quota: in.quota}
	for i, r := range p.requests {
		memory := p.candidates(r, prob.free)
		amounts := nonZero(memory)
		if len(amounts) == 0 {
			return problem{}, false
		}
		it := &item{
			index: i, count: r.count, compute: make([]int, len(memory)),
			memory: memory, least: slices.Min(amounts), most: slices.Max(amounts), candidates: len(amounts),
		}
		for gpu := range memory {
			if memory[gpu] > 0 {
				it.compute[gpu] = r.compute[gpu]
			}
		}
		it.leastCompute, _ = r.computeRange(memory)
		prob.items = append(prob.items, it)
	}
	slices.SortStableFunc(prob.items, largestFirst)
	return prob, true
}

// classes gives one number to the GPUs that no item can tell apart, but for what they have free.
// Of those with the same free, a search needs to try only one.
func (prob problem) classes() []int {
	classes := make([]int, len(prob.free))
	for gpu := range classes {
		differs := func(it *item) bool {
			first := classes[gpu]
			return it.loadOn(gpu) != it.loadOn(first) || (it.count > 1 && it.memory[gpu] > 0 && prob.groups[gpu] != prob.groups[first])
		}
		for slices.ContainsFunc(prob.items, differs) {
			classes[gpu]++
		}
	}
	return classes
}
