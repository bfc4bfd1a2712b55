package placement

import (
	"cmp"
	"encoding/binary"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/size"
)

// filler fills one GPU after another, where search places one item after another. When the pod
// leaves little room to spare, few sets of items fill a GPU well enough, so it ends much sooner.
type filler struct {
	*problem
	// order has copies of the items, whose counts go down as they get GPUs.
	order []*item
	// gpus has the fullest first. free is zero for those that are done.
	gpus      []int
	free      []booking.Load
	allowance size.MiB
	classes   []int
	steps     int
	supply    []supply
	// turns has room for each of gpus' turn.
	turns []turn
	// failed has the states that led nowhere. Many ways to fill the first GPUs leave the same one.
	failed map[string]bool
}

// turn is the filling of one GPU.
type turn struct {
	index, gpu int
	offers     []offer
}

// offer is an item that may go on the GPU.
type offer struct {
	*item
	// must is set if leaving it out can't lead to a fit that taking it wouldn't.
	must bool
	// movable is set if it is never worse off here than on a later GPU.
	movable bool
	// repeats is set if it is just like the offer before.
	repeats bool
	// rest sums this offer and those after it.
	rest booking.Load
}

func newFiller(prob *problem, order []*item, steps int) *filler {
	f := &filler{
		problem: prob, free: slices.Clone(prob.free), allowance: prob.allowance, classes: prob.classes(), steps: steps,
		supply: make([]supply, len(prob.free)), turns: make([]turn, len(prob.free)), failed: map[string]bool{},
	}
	for _, it := range order {
		prob.picks[it.want] = prob.picks[it.want][:0]
		f.order = append(f.order, new(*it))
	}
	for gpu := range f.free {
		if slices.ContainsFunc(order, func(it *item) bool { return it.fitsOn(gpu, f.free) }) {
			f.gpus = append(f.gpus, gpu)
		}
	}
	slices.SortStableFunc(f.gpus, func(a, b int) int { return cmp.Compare(f.free[a].Memory, f.free[b].Memory) })
	return f
}

func (f *filler) run() outcome {
	found := f.fill(0)
	return outcomeOf(found, f.steps)
}

// fill fills the GPUs from this index on.
func (f *filler) fill(index int) bool {
	f.steps -= 2*len(f.order) + 20
	state := f.state(index)
	if f.failed[state] {
		return false
	}
	f.failed[state] = true // If it doesn't fail, nobody asks again.
	waiting := slices.DeleteFunc(slices.Clone(f.order), func(it *item) bool { return it.count == 0 })
	if len(waiting) == 0 {
		return true
	}
	f.steps -= 2 * (len(waiting) + 2) * len(f.free)
	if index == len(f.gpus) || f.steps < 0 || overflows(waiting, f.free, f.allowance, f.supply) {
		return false
	}
	t := &f.turns[index]
	t.index, t.gpu = index, f.gpus[index]
	f.listOffers(t, waiting)
	// This GPU has to take what the later ones have no room for.
	var owed booking.Load
	for _, it := range waiting {
		owed = owed.Plus(it.leastLoad().Times(it.count))
	}
	for _, later := range f.gpus[index+1:] {
		owed = owed.Minus(f.free[later])
	}
	room := f.free[t.gpu]
	f.free[t.gpu] = booking.Load{}
	found := f.take(t, 0, room, owed)
	f.free[t.gpu] = room
	return found
}

// state spells all that bears on filling the GPUs from this index on.
func (f *filler) state(index int) string {
	state := binary.AppendVarint(make([]byte, 0, 128), int64(index))
	if f.isCapped() {
		state = binary.AppendVarint(state, int64(f.allowance))
	}
	for _, it := range f.order {
		state = binary.AppendVarint(state, int64(it.count))
		if picks := f.picks[it.want]; it.count > 0 && len(picks) > 0 {
			state = binary.AppendVarint(state, int64(f.groups[picks[0]]))
		}
	}
	return string(state)
}

func (f *filler) isCapped() bool { return f.allowance < noCap/2 }

func (f *filler) listOffers(t *turn, waiting []*item) {
	t.offers = t.offers[:0]
	for _, it := range waiting {
		picks := f.picks[it.want]
		if !it.fitsOn(t.gpu, f.free) || (len(picks) > 0 && f.groups[picks[0]] != f.groups[t.gpu]) {
			continue
		}
		later, onlyTwins := 0, true
		for _, gpu := range f.gpus[t.index+1:] {
			if it.fitsOn(gpu, f.free) {
				later++
				onlyTwins = onlyTwins && f.classes[gpu] == f.classes[t.gpu] && f.free[gpu] == f.free[t.gpu]
			}
		}
		o := offer{
			item:    it,
			must:    later < it.count || (onlyTwins && len(t.offers) == 0),
			movable: (it.count == 1 || len(picks) > 0) && (!f.isCapped() || it.need[t.gpu] == it.least),
		}
		if n := len(t.offers); n > 0 {
			// Both are on offer, so if they have GPUs, those are in this one's group.
			before := t.offers[n-1].item
			o.repeats = len(f.picks[before.want]) == len(picks) && largestFirst(before, it) == 0
		}
		t.offers = append(t.offers, o)
	}
	var rest booking.Load
	for i := range slices.Backward(t.offers) {
		rest = rest.Plus(t.offers[i].leastLoad())
		t.offers[i].rest = rest
	}
}

// take adds offers, from this one on, to the GPU, and goes on to the next GPU.
func (f *filler) take(t *turn, from int, room, owed booking.Load) bool {
	for i := from; i < len(t.offers); i++ {
		o := &t.offers[i]
		if f.steps--; f.steps < 0 || !o.rest.Holds(owed) {
			return false
		}
		if load := o.loadOn(t.gpu); room.Holds(load) && load.Memory <= f.allowance && (i == from || !o.repeats) {
			f.steps -= 2
			picks := &f.picks[o.want]
			*picks, o.count, f.allowance = append(*picks, t.gpu), o.count-1, f.allowance-load.Memory
			if f.take(t, i+1, room.Minus(load), owed.Minus(o.leastLoad())) {
				return true
			}
			*picks, o.count, f.allowance = (*picks)[:len(*picks)-1], o.count+1, f.allowance+load.Memory
		}
		if o.must {
			return false
		}
	}
	return booking.Load{}.Holds(owed) && !f.wastes(t, room) && f.fill(t.index+1)
}

// wastes reports whether the GPU has room for an offer that was left out. The fuller GPU has been tried.
func (f *filler) wastes(t *turn, room booking.Load) bool {
	f.steps -= len(t.offers)
	return slices.ContainsFunc(t.offers, func(o offer) bool {
		return o.movable && room.Holds(o.loadOn(t.gpu)) && !slices.Contains(f.picks[o.want], t.gpu)
	})
}
