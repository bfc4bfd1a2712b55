package placement

import (
	"cmp"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/size"
)

// ranking scores a GPU for an item. The lowest is tried first, and ties go by the node's order.
type ranking func(it *item, gpu int, free booking.Load) int64

// search gives items their GPUs one after another, and goes back on a dead end. It leaves out only
// choices that are sure to fail, so the first fit that it finds is the first in its ranking.
type search struct {
	*problem
	order []*item
	rank  ranking
	steps int
	// free and allowance start as the problem's, and follow the choices.
	free      []booking.Load
	allowance size.MiB
	// classes is equal for two GPUs that no item can tell apart, but for their free room.
	classes []int
	// options has, for each place in order, room to list the GPUs that its item may take.
	options [][]option
	// ruledOut has the GPUs on which an item is known to lead nowhere. Identical neighbours in
	// order have one list in common: what fails for one fails for the others.
	ruledOut [][]bool
	supply   []supply
}

type option struct {
	gpu   int
	score int64
}

func newSearch(prob *problem, order []*item, rank ranking, steps int) *search {
	gpus := len(prob.free)
	s := &search{
		problem: prob, order: order, rank: rank, steps: steps,
		free: slices.Clone(prob.free), allowance: prob.allowance, classes: prob.classes(),
		options: make([][]option, len(order)), ruledOut: make([][]bool, len(order)), supply: make([]supply, gpus),
	}
	for i, it := range order {
		prob.picks[it.want] = prob.picks[it.want][:0]
		s.options[i] = make([]option, 0, it.candidates)
		if i > 0 && largestFirst(it, order[i-1]) == 0 {
			s.ruledOut[i] = s.ruledOut[i-1]
		} else {
			s.ruledOut[i] = make([]bool, gpus)
		}
	}
	return s
}

func (prob *problem) classes() []int {
	classes := make([]int, len(prob.free))
	for gpu := range classes {
		classes[gpu] = gpu
		for other := range gpu {
			if classes[other] == other && !slices.ContainsFunc(prob.items, func(it *item) bool {
				return it.need[gpu] != it.need[other] || (it.count > 1 && it.need[gpu] > 0 && prob.groups[gpu] != prob.groups[other])
			}) {
				classes[gpu] = other
				break
			}
		}
	}
	return classes
}

func (s *search) run() outcome {
	found := s.place(0)
	return outcomeOf(found, s.steps)
}

func outcomeOf(found bool, stepsLeft int) outcome {
	switch {
	case found:
		return fits
	case stepsLeft < 0:
		return outOfSteps
	}
	return doesNotFit
}

// place places the items from this depth on.
func (s *search) place(depth int) bool {
	if depth == len(s.order) {
		return true
	}
	if rest := s.order[depth:]; len(rest) > 1 {
		if s.steps -= (len(rest) + 2) * len(s.free); s.steps < 0 || overflows(rest, s.free, s.allowance, s.supply) {
			return false
		}
	}
	it, ruledOut := s.order[depth], s.ruledOut[depth]
	options := s.options[depth][:0]
	for gpu, free := range s.free {
		if !ruledOut[gpu] && it.fitsOn(gpu, s.free) {
			options = append(options, option{gpu, s.rank(it, gpu, free)})
		}
	}
	slices.SortFunc(options, func(a, b option) int { return cmp.Or(cmp.Compare(a.score, b.score), a.gpu-b.gpu) })
	s.steps -= len(s.free) + 4*len(options)
	found := s.choose(depth, options, it.count)
	for _, o := range options {
		ruledOut[o.gpu] = false
	}
	return found
}

// choose gives the item at this depth as many more GPUs as it is missing, and goes on to the next.
func (s *search) choose(depth int, options []option, missing int) bool {
	if missing == 0 {
		return s.place(depth + 1)
	}
	it := s.order[depth]
	picks := &s.picks[it.want]
	isFirst := missing == it.count
	for i, o := range options[:max(len(options)-missing+1, 0)] {
		if s.steps -= i + 4; s.steps < 0 {
			return false
		}
		if !isFirst && s.groups[o.gpu] != s.groups[(*picks)[0]] {
			continue
		}
		hasTwin := slices.ContainsFunc(options[:i], func(tried option) bool {
			return s.classes[tried.gpu] == s.classes[o.gpu] && s.free[tried.gpu] == s.free[o.gpu]
		})
		if load := it.loadOn(o.gpu); !hasTwin && load.Memory+it.least*size.MiB(missing-1) <= s.allowance {
			s.free[o.gpu], s.allowance = s.free[o.gpu].Minus(load), s.allowance-load.Memory
			*picks = append(*picks, o.gpu)
			if s.choose(depth, options[i+1:], missing-1) {
				return true
			}
			*picks = (*picks)[:len(*picks)-1]
			s.free[o.gpu], s.allowance = s.free[o.gpu].Plus(load), s.allowance+load.Memory
		}
		if isFirst {
			s.ruledOut[depth][o.gpu] = true
		}
	}
	return false
}
