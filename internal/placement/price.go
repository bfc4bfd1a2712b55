package placement

import (
	"cmp"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
)

// market settles pods that repeat a few kinds of share, which the searches try in too many orders.
// It gives each kind a price, and loads each GPU with what is worth most. Prices rise for the kinds
// that are left over, until everything is taken, or the GPUs can't hold the pod's worth.
type market struct {
	*problem
	kinds []kind
	steps int
	// wares, taken, best and worth belong to the GPU that is being loaded.
	wares       []ware
	taken, best []int
	worth       int64
}

// kind is the items that are just alike. A GPU takes each at most once, and if none takes more
// than there are items, their slices can always be dealt out.
type kind []*item

func (k kind) slices() int { return len(k) * k[0].count }

// ware is a kind that is on offer to a GPU.
type ware struct {
	kind, most int
	load       booking.Load
	price      int64
	// rest is the worth of this ware and all after it.
	rest int64
}

func newMarket(prob *problem, steps int) *market {
	m := &market{problem: prob, steps: steps}
	for i, it := range prob.items {
		if i == 0 || largestFirst(prob.items[i-1], it) != 0 {
			m.kinds = append(m.kinds, nil)
		}
		m.kinds[len(m.kinds)-1] = append(m.kinds[len(m.kinds)-1], it)
	}
	m.taken, m.best = make([]int, len(m.kinds)), make([]int, len(m.kinds))
	return m
}

func (m *market) run() outcome {
	if len(m.kinds) == 0 {
		return fits
	}
	var gpus []int
	var largest booking.Load
	for gpu, free := range m.free {
		gpus = append(gpus, gpu)
		largest = booking.Load{Memory: max(largest.Memory, free.Memory), Compute: max(largest.Compute, free.Compute)}
	}
	slices.SortStableFunc(gpus, func(a, b int) int {
		return cmp.Or(cmp.Compare(m.free[a].Memory, m.free[b].Memory), m.free[a].Compute-m.free[b].Compute)
	})
	toFit := make([]int64, len(m.kinds))
	for i, k := range m.kinds {
		toFit[i] = partOf(k[0].leastLoad(), largest) + 1
	}
	toRuleOut, classes := slices.Clone(toFit), m.classes()
	for round := int64(0); m.steps >= 0; round++ {
		if m.sellsOut(gpus, toFit) {
			return fits
		}
		if m.isWorthTooMuch(gpus, classes, toRuleOut, round) {
			return doesNotFit
		}
	}
	return outOfSteps
}

// sellsOut loads one GPU after another. If that is no fit, it changes the prices.
func (m *market) sellsOut(gpus []int, prices []int64) bool {
	left, places := m.demand(), make([][]int, len(m.kinds))
	for _, gpu := range gpus {
		m.load(gpu, prices, left)
		for i, n := range m.best {
			left[i] -= n
			for range n {
				places[i] = append(places[i], gpu)
			}
		}
	}
	for i, n := range left {
		if n > 0 {
			prices[i] += prices[i]/16 + prices[i]*int64(n)/int64(8*m.kinds[i].slices()) + 1
		}
	}
	rescale(prices)
	return slices.Max(left) == 0 && m.deal(places)
}

// deal gives each kind's GPUs to its items in turn. Prices know of neither groups nor the
// allowance, so a fit that breaks one of those ends the market.
func (m *market) deal(places [][]int) bool {
	allowance, valid := m.allowance, true
	for i, k := range m.kinds {
		for _, it := range k {
			m.picks[it.want] = m.picks[it.want][:0]
		}
		slices.SortFunc(places[i], func(a, b int) int { return cmp.Or(m.groups[a]-m.groups[b], a-b) })
		for n, gpu := range places[i] {
			it := k[n%len(k)]
			m.picks[it.want] = append(m.picks[it.want], gpu)
			allowance -= it.need[gpu]
			valid = valid && allowance >= 0 && m.groups[gpu] == m.groups[m.picks[it.want][0]]
		}
	}
	if !valid {
		m.steps = -1
	}
	return valid
}

// isWorthTooMuch reports whether the pod is worth more than the GPUs could hold if each had the
// first choice. At any prices, that rules out a fit. If it isn't, the prices move towards that.
func (m *market) isWorthTooMuch(gpus, classes []int, prices []int64, round int64) bool {
	demand, short := m.demand(), m.demand()
	for i, gpu := range gpus {
		if before := gpus[max(i-1, 0)]; i == 0 || classes[before] != classes[gpu] || m.free[before] != m.free[gpu] {
			m.load(gpu, prices, demand)
		}
		for k, n := range m.best {
			short[k] -= n
		}
	}
	var excess, steepest int64 = 0, 1
	for k, n := range short {
		excess, steepest = excess+prices[k]*int64(n), max(steepest, int64(n), int64(-n))
	}
	for k, n := range short {
		prices[k] = max(prices[k]+topPrice*int64(n)/steepest/(4+round), 0)
	}
	rescale(prices)
	return excess > 0 && m.steps >= 0
}

const topPrice = 1 << 20

func rescale(prices []int64) {
	top := max(slices.Max(prices), 1)
	for i := range prices {
		prices[i] = prices[i] * topPrice / top
	}
}

func (m *market) demand() []int {
	demand := make([]int, len(m.kinds))
	for i, k := range m.kinds {
		demand[i] = k.slices()
	}
	return demand
}

// load sets best to the count of each kind, out of what is left, that is worth most on this GPU.
func (m *market) load(gpu int, prices []int64, left []int) {
	m.steps -= 4*len(m.kinds) + 8
	m.wares, m.worth = m.wares[:0], 0
	clear(m.best)
	for i, k := range m.kinds {
		if left[i] > 0 && k[0].fitsOn(gpu, m.free) {
			m.wares = append(m.wares, ware{kind: i, most: min(left[i], len(k)), load: k[0].loadOn(gpu), price: prices[i]})
		}
	}
	slices.SortStableFunc(m.wares, func(a, b ware) int {
		return cmp.Compare(b.price*int64(a.load.Memory), a.price*int64(b.load.Memory))
	})
	var rest int64
	for i, w := range slices.Backward(m.wares) {
		rest += w.price * int64(w.most)
		m.wares[i].rest = rest
	}
	m.add(m.wares, m.free[gpu], 0)
}

// add tries the wares, which have the dearest MiB first, in the room that is left.
func (m *market) add(wares []ware, room booking.Load, worth int64) {
	if worth > m.worth {
		m.worth = worth
		copy(m.best, m.taken)
	}
	for i := range wares {
		w, behind := &wares[i], m.worth-worth
		if m.steps--; m.steps < 0 || w.rest <= behind || w.price*int64(room.Memory) <= behind*int64(w.load.Memory) {
			return
		}
		n := 0
		for n < w.most && room.Holds(w.load.Times(n+1)) {
			n++
		}
		for ; n > 0; n-- {
			m.steps -= 2
			m.taken[w.kind] = n
			m.add(wares[i+1:], room.Minus(w.load.Times(n)), worth+w.price*int64(n))
		}
		m.taken[w.kind] = 0
	}
}
