package placement

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/tests/seeded"
)

func TestMain(m *testing.M) { seeded.Main(m, 3000) }

type trial struct {
	gpus []booking.GPU
	cfg  config.Config
	ask  Ask
}

func oneOf[T any](t *rapid.T, label string, values ...T) T {
	return rapid.SampledFrom(values).Draw(t, label)
}

// drawTrial draws from few values, so that ties, equal GPUs and exact fits are common.
func drawTrial(t *rapid.T) trial {
	cfg := config.Default()
	cfg.ReserveMemory = 0
	cfg.Placement = oneOf(t, "placement", config.Pack, config.Spread)
	cfg.Pools = oneOf(t, "pools", config.Shared, config.Shared, config.PerModel, config.PerGPU)
	if limit := oneOf[size.MiB](t, "cap", 0, 0, 0, 12000, 20000); limit > 0 {
		cfg.Namespaces = map[string]config.Namespace{"team": {Memory: &limit}}
	}
	var n node.Node
	for i := range oneOf(t, "gpus", 4, 3, 5, 2, 1) {
		g := node.GPU{UUID: fmt.Sprint("GPU-", i), Model: oneOf(t, "model", "A", "A", "B"),
			Memory: oneOf[size.MiB](t, "memory", 8000, 8000, 12000)}
		if oneOf(t, "mig", false, false, false, true) {
			g.Parent = "GPU-card"
		}
		n.GPUs = append(n.GPUs, g)
	}
	gpus := Layout(n, cfg)
	for i := range gpus {
		gpus[i].Booked = oneOf(t, "booked", booking.Load{}, booking.Load{}, booking.Load{}, booking.Load{Memory: 2000, Compute: 20,
			Shares: 1}, booking.Load{Memory: 1000, Compute: 60, Shares: 1}, booking.Load{Memory: 1000, Compute: 0, Shares: 47})
		gpus[i].Foreign = oneOf[size.MiB](t, "foreign", 0, 0, 0, 1000)
	}
	var keys []string
	for i := range oneOf(t, "shares", 4, 5, 3, 6, 2, 1) {
		for _, key := range []string{
			oneOf(t, "size", "memory=3000Mi", "memory=4000Mi", "memory=2000Mi", "memory=5000Mi", "memory=1000Mi", "memory=30%", "memory=50%"),
			oneOf(t, "compute", "", "", "compute=30", "compute=50", "compute=70", "compute=proportional", "compute=proportional"),
			oneOf(t, "count", "", "", "", "gpus=2", "", "", "", "gpus=2", "gpus=3", "gpus=all"),
			oneOf(t, "filter", "", "", "", "", "", "", "model=A", "model=B"),
		} {
			if key != "" {
				keys = append(keys, fmt.Sprintf("c%d.%s", i, key))
			}
		}
	}
	return trial{gpus, cfg, askFor(t, strings.Join(keys, " "))}
}

// bruteForce tries every set of GPUs for every request in turn, the policy's favourites first.
// It has no code in common with the search.
func (tr trial) bruteForce(requests []request.Request, left size.MiB) ([][]int, bool) {
	if len(requests) == 0 {
		return nil, true
	}
	r := requests[0]
	var matching []int
	for i, g := range tr.gpus {
		if len(r.Models) == 0 || r.Models[0] == g.Model {
			matching = append(matching, i)
		}
	}
	free := func(i int) size.MiB { return tr.gpus[i].Usable - tr.gpus[i].Booked.Memory - tr.gpus[i].Foreign }
	slices.SortStableFunc(matching, func(a, b int) int {
		if tr.cfg.Placement == config.Spread {
			a, b = b, a
		}
		return cmp.Compare(free(a), free(b))
	})
	for set := uint(1)<<len(matching) - 1; set > 0; set-- {
		if bits.OnesCount(set) != cmp.Or(r.GPUs, len(matching)) {
			continue
		}
		var assigned []int
		for i, gpu := range matching {
			if set>>(len(matching)-1-i)&1 == 1 {
				assigned = append(assigned, gpu)
			}
		}
		slices.Sort(assigned)
		if next, taken, ok := tr.with(r, assigned); ok && taken <= left {
			if rest, ok := next.bruteForce(requests[1:], left-taken); ok {
				return append([][]int{assigned}, rest...), true
			}
		}
	}
	return nil, false
}

// with books a request on these GPUs, and reports whether that keeps every rule.
func (tr trial) with(r request.Request, assigned []int) (next trial, taken size.MiB, ok bool) {
	tr.gpus = slices.Clone(tr.gpus)
	for _, i := range assigned {
		g, first := &tr.gpus[i], tr.gpus[assigned[0]]
		compute := r.ComputeOn(g.Usable)
		need := r.MemoryOn(g.Usable)
		taken += need
		g.Booked = booking.Load{Memory: g.Booked.Memory + need, Compute: g.Booked.Compute + compute, Shares: g.Booked.Shares + 1}
		if g.Booked.Memory+g.Foreign > g.Usable || g.Booked.Compute > 100 || g.Booked.Shares > 48 ||
			g.IsMIG() != first.IsMIG() || (!g.IsMIG() && g.Pool != first.Pool) || !r.MatchesModel(g.Model) {
			return tr, 0, false
		}
	}
	return tr, taken, true
}

func (tr trial) quota() size.MiB {
	if limit := tr.cfg.Namespaces["team"].Memory; limit != nil {
		return *limit
	}
	return noQuota
}

func (tr trial) requireValid(t require.TestingT, assigned [][]int) {
	left := tr.quota()
	for i, r := range tr.ask.Pod.Requests {
		if r.GPUs > 0 {
			require.Len(t, slices.Compact(slices.Sorted(slices.Values(assigned[i]))), r.GPUs)
		}
		next, taken, ok := tr.with(r, assigned[i])
		require.True(t, ok, "%v overbooks or breaks a rule", assigned)
		tr, left = next, left-taken
	}
	require.GreaterOrEqual(t, left, size.MiB(0))
}

func TestAgreesWithBruteForceAndNeverOverbooks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tr := drawTrial(t)
		before := slices.Clone(tr.gpus)
		shares, err := Place(tr.gpus, tr.cfg, tr.ask)
		require.Equal(t, before, tr.gpus)
		if _, fits := tr.bruteForce(tr.ask.Pod.Requests, tr.quota()); fits {
			require.NoError(t, err)
			tr.requireValid(t, indexes(tr.gpus, shares))
			Book(tr.gpus, shares)
			require.NotEqual(t, before, tr.gpus)
			for _, gpu := range tr.gpus {
				require.LessOrEqual(t, gpu.Booked.Compute, 100)
			}
			return
		}
		require.Error(t, err)
		want := refusal.NoCapacity
		_, fitsUncapped := tr.bruteForce(tr.ask.Pod.Requests, noQuota)
		for i := range tr.gpus {
			tr.gpus[i].Booked, tr.gpus[i].Foreign = booking.Load{}, 0
		}
		if _, fits := tr.bruteForce(tr.ask.Pod.Requests, noQuota); !fits {
			want = refusal.NoSuchGPU
		} else if _, fits := tr.bruteForce(tr.ask.Pod.Requests, tr.quota()); !fits || fitsUncapped {
			want = refusal.NotAllowed
		}
		require.Equal(t, want, refusal.From(err).Reason, err.Error())
	})
}

// Small pods never get past backtracking, so bin completion is called here by itself.
func TestBinCompletionAgreesWithBruteForce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tr := drawTrial(t)
		p := newPlacer(tr.gpus, tr.cfg, tr.ask)
		if p.matchRequests() != nil {
			return
		}
		prob, ok := p.newProblem(p.current())
		if !ok {
			return
		}
		_, want := tr.bruteForce(tr.ask.Pod.Requests, tr.quota())
		assigned, result := completeBins(prob, searchSteps)
		require.Equal(t, outcomeOf(want, 0), result)
		if want {
			tr.requireValid(t, assigned)
		}
	})
}

func TestTheLargestShareChoosesFirstByThePolicy(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tr := drawTrial(t)
		// Sizes that differ, and fall with the names, leave no doubt about which share is largest.
		for i := range tr.ask.Pod.Requests {
			r := &tr.ask.Pod.Requests[i]
			r.GPUs, r.Part = max(r.GPUs, 1), request.Ratio{}
			r.Memory = size.MiB((6000 - 600*i) / r.GPUs)
		}
		if want, fits := tr.bruteForce(tr.ask.Pod.Requests, tr.quota()); fits {
			shares, err := Place(tr.gpus, tr.cfg, tr.ask)
			require.NoError(t, err)
			require.Equal(t, want, indexes(tr.gpus, shares))
		}
	})
}

func TestContainersNamesAndOrderDontCount(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tr := drawTrial(t)
		outcome := func(requests []request.Request) (refusal.Reason, []booking.GPU) {
			ask, gpus := tr.ask, slices.Clone(tr.gpus)
			ask.Pod.Requests = slices.Clone(requests)
			for i := range requests {
				ask.Pod.Requests[i].Name = fmt.Sprint("c", i)
			}
			shares, err := Place(gpus, tr.cfg, ask)
			if err != nil {
				return refusal.From(err).Reason, nil
			}
			Book(gpus, shares)
			return "", gpus
		}
		reason, booked := outcome(tr.ask.Pod.Requests)
		shuffledReason, shuffledBooked := outcome(rapid.Permutation(tr.ask.Pod.Requests).Draw(t, "order"))
		require.Equal(t, reason, shuffledReason)
		require.Equal(t, booked, shuffledBooked)
	})
}

func TestNSharesOfOneNthFit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.IntRange(1, 48).Draw(t, "n")
		cfg := config.Default()
		memory := cfg.ReserveMemory + cfg.MinMemory*size.MiB(n) + size.MiB(rapid.IntRange(0, 200_000).Draw(t, "spare"))
		sms := rapid.IntRange(2, 200).Draw(t, "sms")
		gpus := Layout(node.Node{GPUs: []node.GPU{{UUID: "GPU-0", Memory: memory, SMs: sms}}}, cfg)
		ask := askFor(t, fmt.Sprint("fraction=1/", n))
		for range n {
			shares, err := Place(gpus, cfg, ask)
			require.NoError(t, err)
			require.GreaterOrEqual(t, shares[0].Ceiling*sms/100, 2, "a client needs two SMs")
			Book(gpus, shares)
		}
	})
}
