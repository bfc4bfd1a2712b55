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
	searchSteps = 900_000
	// diagnosisSteps is for each of the questions that find a refusal's reason.
	diagnosisSteps = 100_000
)

type outcome int

const (
	doesNotFit outcome = iota
	fits
	outOfSteps
)

// item is a share that the search has to place.
type item struct {
	// want is its index in placer.wants.
	want           int
	count, compute int
	// need is 0 on the GPUs that it can't have. least and most are taken over the others.
	need        []size.MiB
	least, most size.MiB
	candidates  int
}

func (it *item) loadOn(gpu int) booking.Load {
	return booking.Load{Memory: it.need[gpu], Compute: it.compute, Shares: 1}
}

func (it *item) leastLoad() booking.Load {
	return booking.Load{Memory: it.least, Compute: it.compute, Shares: 1}
}

func (it *item) fitsOn(gpu int, free []booking.Load) bool {
	return it.need[gpu] > 0 && free[gpu].Holds(it.loadOn(gpu))
}

// largestFirst orders items by nothing but what they ask, so that containers' names don't count.
func largestFirst(a, b *item) int {
	if order := cmp.Or(
		cmp.Compare(b.most*size.MiB(b.count), a.most*size.MiB(a.count)),
		cmp.Compare(b.compute*b.count, a.compute*a.count),
		cmp.Compare(b.count, a.count),
		cmp.Compare(a.candidates, b.candidates),
	); order != 0 {
		return order
	}
	return slices.Compare(b.need, a.need)
}

// problem is one scenario, reduced to numbers.
type problem struct {
	items     []*item
	free      []booking.Load
	groups    []int
	allowance size.MiB
	// picks has the GPUs of each want.
	picks [][]int
	// ranked is every item in the order of choosing, with those that had no choice.
	ranked []*item
}

// solve returns the GPUs of each of p.wants.
//
// The first search tries GPUs in the order of the policy, so its answer is the preferred one. It
// settles nearly every pod at once. A pod that it can't settle is tight enough that any fit will do.
func (p *placer) solve(in scenario, steps int) ([][]int, outcome) {
	prob, ok := p.reduce(in)
	if !ok {
		return nil, doesNotFit
	}
	if len(prob.items) == 0 {
		return prob.picks, fits
	}
	result := newSearch(prob, prob.items, prob.byFreeMemory(p.cfg.Placement == config.Spread), steps/4).run()
	if result == outOfSteps {
		result = prob.findAny(steps - steps/4)
	}
	return prob.picks, result
}

// reduce books the shares that have no choice of GPUs, and leaves the rest as items.
func (p *placer) reduce(in scenario) (*problem, bool) {
	prob := &problem{free: p.room(in), groups: p.groups, allowance: in.allowance, picks: make([][]int, len(p.wants))}
	for i := range p.wants {
		w := &p.wants[i]
		it := &item{want: i, count: w.count, compute: w.Compute, least: noCap}
		if it.need, it.candidates = p.candidates(w, prob.free); it.candidates == 0 {
			return nil, false
		}
		for _, need := range it.need {
			if need > 0 {
				it.least, it.most = min(it.least, need), max(it.most, need)
			}
		}
		prob.ranked = append(prob.ranked, it)
	}
	slices.SortStableFunc(prob.ranked, largestFirst)
	for _, it := range prob.ranked {
		if it.hasChoice() {
			prob.items = append(prob.items, it)
			continue
		}
		for gpu, need := range it.need {
			if need == 0 {
				continue
			}
			if !it.fitsOn(gpu, prob.free) || need > prob.allowance {
				return nil, false
			}
			prob.free[gpu] = prob.free[gpu].Minus(it.loadOn(gpu))
			prob.allowance -= need
			prob.picks[it.want] = append(prob.picks[it.want], gpu)
		}
	}
	return prob, true
}

func (it *item) hasChoice() bool { return it.candidates > it.count }

// byFreeMemory is the operator's policy. An item sees only the bookings of those that choose before it.
func (prob *problem) byFreeMemory(spread bool) ranking {
	// early has, for each want, the memory that reduce has booked ahead of its turn.
	early := make([][]size.MiB, len(prob.picks))
	booked := make([]size.MiB, len(prob.free))
	for _, it := range slices.Backward(prob.ranked) {
		if early[it.want] = booked; !it.hasChoice() {
			booked = slices.Clone(booked)
			for gpu, need := range it.need {
				booked[gpu] += need
			}
		}
	}
	return func(it *item, gpu int, free booking.Load) int64 {
		free.Memory += early[it.want][gpu]
		if spread {
			return -int64(free.Memory)
		}
		return int64(free.Memory)
	}
}
