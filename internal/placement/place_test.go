package placement

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/refusal"
)

var (
	p4       = node.GPU{UUID: "GPU-p4", Model: "Tesla P4", Memory: 7680, SMs: 20, Capability: "6.1"}
	wholeL4  = node.GPU{UUID: "GPU-l4", Model: "NVIDIA L4", Memory: 23034, SMs: 58, Capability: "8.9"}
	drained  = refusal.New(refusal.Draining, "it is drained")
	broken   = refusal.New(refusal.NotReady, "Xid 79")
	heldByID = refusal.New(refusal.UserConflict, "uid 1000 holds it")
)

// situation is a pod that comes to a node, where other pods may be.
type situation struct {
	node, config string
	extra        []node.GPU
	before       []string
	closed       map[int]*refusal.Error
	foreign      bool
	keys         string
}

func (s situation) place(t *testing.T) ([]booking.GPU, []booking.Share, error) {
	n, cfg := loadNode(t, s.node), parseConfig(t, s.config)
	n.GPUs = append(n.GPUs, s.extra...)
	gpus, ask := Layout(n, cfg), askFor(t, s.keys)
	for _, keys := range s.before {
		shares, err := Place(gpus, cfg, askFor(t, keys))
		require.NoError(t, err)
		Book(gpus, shares)
		ask.NamespaceUsed += shares[0].Memory()
	}
	for i, why := range s.closed {
		gpus[i].Closed = why
	}
	if s.foreign {
		gpus[0].Foreign = 20 << 10
	}
	shares, err := Place(gpus, cfg, ask)
	return gpus, shares, err
}

func TestChoosesGPUs(t *testing.T) {
	for _, tc := range []struct {
		name string
		situation
		want [][]int
	}{
		{"pack joins the first pod", situation{node: "l4x4", before: []string{"memory=4Gi"}, keys: "memory=4Gi"}, [][]int{{0}}},
		{"spread avoids it", situation{node: "l4x4", config: "placement: spread", before: []string{"memory=4Gi"}, keys: "memory=4Gi"},
			[][]int{{1}}},
		{"two GPUs are different ones", situation{node: "l4x4", keys: "memory=4Gi gpus=2"}, [][]int{{0, 1}}},
		{"slices are in the node's order", situation{node: "mixed", keys: "memory=4Gi gpus=2"}, [][]int{{0, 2}}},
		{"A10 is not A100", situation{node: "mixed", config: "placement: spread", keys: "memory=4Gi model=a10"}, [][]int{{0}}},
		{"all is all that match", situation{node: "mixed", keys: "memory=4Gi gpus=all model=T4,A100"}, [][]int{{1, 2}}},
		{"all leaves out what the operator kept", situation{node: "l4x4", config: "gpus: [1, 3]", keys: "memory=4Gi gpus=all"}, [][]int{{1, 3}}},
		{"a uuid in any case", situation{node: "l4x4", keys: "memory=4Gi uuid=gpu-539E78E6-444b-5d00-9419-b10f60048680"}, [][]int{{2}}},
		{"memory held outside is not free", situation{node: "l4x4", foreign: true, keys: "memory=8Gi"}, [][]int{{1}}},
		{"an old card harms no other", situation{node: "mixed", extra: []node.GPU{p4}, keys: "memory=4Gi model=T4"}, [][]int{{2}}},
		{"a closed GPU is passed over", situation{node: "l4x4", closed: map[int]*refusal.Error{0: drained}, keys: "memory=4Gi"}, [][]int{{1}}},
		{"MIG devices span pools", situation{node: "h100-mig", extra: []node.GPU{wholeL4}, keys: "memory=4Gi gpus=2"}, [][]int{{0, 1}}},
		{"cards stay in one pool", situation{node: "mixed", config: "pools: per-model",
			extra: []node.GPU{wholeL4, {UUID: "GPU-l4b", Model: "NVIDIA L4", Memory: 23034}}, keys: "memory=4Gi gpus=2"}, [][]int{{3, 4}}},
		{"a cap steers to a smaller GPU",
			situation{node: "mixed", config: "{placement: spread, namespaces: {team: {memory: 8Gi}}}", keys: "memory=50%"}, [][]int{{2}}},
		{"overcommit lets compute pass 100", situation{node: "t4", config: "computeOvercommit: 1.15",
			before: []string{"memory=1Gi compute=100"}, keys: "memory=1Gi compute=15"}, [][]int{{0}}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			gpus, shares, err := tc.place(t)
			require.NoError(t, err)
			require.Equal(t, tc.want, indexes(gpus, shares))
		})
	}
}

func TestCeilings(t *testing.T) {
	for _, tc := range []struct {
		name string
		situation
		booked, ceiling int
	}{
		{"none asked, none booked", situation{node: "t4", keys: "memory=1Gi"}, 0, 100},
		{"raised to two SMs", situation{node: "a16", keys: "memory=1Gi compute=5"}, 5, 20},
		{"the highest floor of unlike GPUs", situation{node: "mixed", keys: "memory=1Gi compute=1 gpus=all"}, 1, 5},
		{"an unknown SM count", situation{node: "t4", extra: []node.GPU{{UUID: "GPU-x", Model: "X", Memory: 9000}},
			keys: "memory=1Gi compute=5 model=X"}, 5, 20},
		{"a fraction under 1% still has one", situation{node: "h100x8", keys: "fraction=1/150"}, 0, 2},
	} {
		t.Run(tc.name, func(t *testing.T) {
			_, shares, err := tc.place(t)
			require.NoError(t, err)
			require.Equal(t, [2]int{tc.booked, tc.ceiling}, [2]int{shares[0].Compute, shares[0].Ceiling})
		})
	}
}

func TestRefusals(t *testing.T) {
	type closed = map[int]*refusal.Error
	for _, tc := range []struct {
		name string
		situation
		reason refusal.Reason
		says   string
	}{
		{"full", situation{node: "t4", before: []string{"memory=12160Mi"}, keys: "memory=8Gi"}, refusal.NoCapacity,
			`mpshare: no-capacity: container "app" asks for 8192Mi on 1 GPU; the most free is 3072Mi, on GPU 0 (Tesla T4)`},
		{"out of compute", situation{node: "t4", before: []string{"memory=1Gi compute=90"}, keys: "memory=1Gi compute=25"},
			refusal.NoCapacity, "only compute 10 left"},
		{"out of shares", situation{node: "a30", config: "minMemory: 1Mi", before: strings.Fields(strings.Repeat("memory=1Mi ", 48)),
			keys: "memory=1Gi"}, refusal.NoCapacity, "48 shares"},
		{"held outside", situation{node: "a30", foreign: true, keys: "memory=8Gi"}, refusal.NoCapacity, "outside any share hold 20480Mi"},
		{"all is never fewer", situation{node: "l4x4", before: []string{"fraction=1"}, keys: "memory=1Gi gpus=all"}, refusal.NoCapacity,
			"there is room on 3"},
		{"each would fit alone", situation{node: "t4", before: []string{"memory=4Gi"}, keys: "a.memory=6Gi b.memory=6Gi"},
			refusal.NoCapacity, "2 shares ask for 12288Mi in all"},
		{"under the minimum", situation{node: "t4", keys: "a.memory=99Gi b.memory=511Mi"}, refusal.InvalidRequest,
			`container "b" asks for 511Mi, which is under minMemory; ask for at least 512Mi`},
		{"a part under the minimum", situation{node: "t4", keys: "memory=3%"}, refusal.InvalidRequest, "456Mi on GPU 0 (Tesla T4)"},
		{"too large", situation{node: "t4", keys: "memory=15Gi"}, refusal.NoSuchGPU, "the largest is GPU 0 (Tesla T4) with 15232Mi usable"},
		{"too large for the second", situation{node: "mixed", keys: "memory=40Gi gpus=2"}, refusal.NoSuchGPU, "only 1 can hold that"},
		{"too many", situation{node: "l4x4", keys: "memory=1Gi gpus=5"}, refusal.NoSuchGPU, "this node has 4 usable GPUs"},
		{"another model", situation{node: "t4", keys: "memory=1Gi model=A100"}, refusal.NoSuchGPU, "among GPU 0 (Tesla T4)"},
		{"an old card", situation{node: "mixed", extra: []node.GPU{p4}, keys: "memory=1Gi model=P4"}, refusal.NoSuchGPU,
			"GPU 3 (Tesla P4): older than Volta"},
		{"all with an old card", situation{node: "mixed", extra: []node.GPU{p4}, keys: "memory=1Gi gpus=all"}, refusal.NoSuchGPU,
			"older than Volta"},
		{"a GPU that the operator kept", situation{node: "mixed", config: "gpus: 0", keys: "memory=1Gi model=T4"}, refusal.NoSuchGPU,
			"not in the config's gpus"},
		{"MIG beside cards", situation{node: "h100-mig", extra: []node.GPU{wholeL4}, keys: "memory=1Gi gpus=all"}, refusal.NoSuchGPU,
			"can't mix MIG devices and whole cards"},
		{"across pools", situation{node: "l4x4", config: "pools: per-gpu", keys: "memory=1Gi gpus=2"}, refusal.NoSuchGPU, "set pools: shared"},
		{"init containers in turn", situation{node: "t4", keys: "a.memory=10Gi b.memory=10Gi c.memory=10Gi"}, refusal.NoSuchGPU,
			"the pod's share (mpshare.dev/memory)"},
		{"an unlisted namespace", situation{node: "t4", config: "namespaces: {other: {}}", keys: "memory=1Gi"}, refusal.NotAllowed,
			`namespace "team" may not ask`},
		{"a cap summed over GPUs",
			situation{node: "l4x4", config: "namespaces: {team: {memory: 10Gi}}", before: []string{"memory=3Gi"}, keys: "memory=4Gi gpus=2"},
			refusal.NotAllowed, "7168Mi left of its cap of 10240Mi on this node, and this would take 8192Mi"},
		{"drained", situation{node: "t4", closed: closed{0: drained}, keys: "memory=1Gi"}, refusal.Draining,
			"GPU 0 (Tesla T4) takes no new shares: it is drained"},
		{"drained and full", situation{node: "t4", before: []string{"fraction=1"}, closed: closed{0: drained}, keys: "memory=1Gi"},
			refusal.Draining, "it is drained"},
		{"drained and too small", situation{node: "t4", closed: closed{0: drained}, keys: "memory=20Gi"}, refusal.NoSuchGPU, "15232Mi usable"},
		{"one of all is broken", situation{node: "l4x4", closed: closed{2: broken}, keys: "memory=1Gi gpus=all"}, refusal.NotReady,
			"GPU 2 (NVIDIA L4) takes no new shares: Xid 79"},
		{"it needs both closed ones", situation{node: "l4x4", closed: closed{0: heldByID, 1: drained}, keys: "memory=1Gi gpus=4"},
			refusal.Draining, "GPU 1"},
		{"it needs either closed one", situation{node: "l4x4", closed: closed{0: drained, 1: heldByID}, keys: "memory=1Gi gpus=3"},
			refusal.UserConflict, "uid 1000 holds it"},
		{"a closed one that wouldn't do", situation{node: "mixed", before: []string{"memory=70Gi"}, closed: closed{2: drained},
			keys: "memory=30Gi"}, refusal.NoCapacity, "the most free is 22900Mi"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			_, shares, err := tc.place(t)
			require.Nil(t, shares)
			require.Equal(t, tc.reason, reasonOf(err), err)
			require.ErrorContains(t, err, tc.says)
		})
	}
}

func TestNamespaceRulesAreForPodsOnly(t *testing.T) {
	cfg, ask := parseConfig(t, "namespaces: {}"), askFor(t, "memory=1Gi")
	ask.Capped = false
	_, err := Place(Layout(loadNode(t, "t4"), cfg), cfg, ask)
	require.NoError(t, err)
}

func TestPinnedGPUsAreCheckedAgainstTheRequest(t *testing.T) {
	cfg := config.Default()
	gpus := Layout(loadNode(t, "mixed"), cfg)
	a10, a100, t4 := gpus[0].UUID, gpus[1].UUID, gpus[2].UUID
	for _, tc := range []struct {
		keys   string
		pinned []string
		want   refusal.Reason
	}{
		{"memory=1Gi", []string{a100}, ""},
		{"memory=1Gi gpus=2", []string{t4, a100}, ""},
		{"memory=1Gi", []string{a10, a100}, refusal.NoSuchGPU},
		{"memory=1Gi gpus=2", []string{a10, a10}, refusal.NoSuchGPU},
		{"memory=1Gi gpus=all", []string{a10, a100}, refusal.NoSuchGPU},
		{"memory=1Gi model=T4", []string{a10}, refusal.NoSuchGPU},
		{"memory=1Gi", []string{"GPU-gone"}, refusal.NoSuchGPU},
		{"memory=20Gi", []string{t4}, refusal.NoSuchGPU},
	} {
		ask := askFor(t, tc.keys)
		ask.Pinned = map[string][]string{"": tc.pinned}
		shares, err := Place(gpus, cfg, ask)
		require.Equal(t, tc.want, reasonOf(err), "%s on %v: %v", tc.keys, tc.pinned, err)
		if err == nil {
			require.ElementsMatch(t, tc.pinned, shares[0].UUIDs())
		}
	}
}

func TestLayout(t *testing.T) {
	n := node.Node{GPUs: []node.GPU{
		wholeL4, p4,
		{UUID: "GPU-gb10", Model: "NVIDIA GB10", Capability: "12.1"},
		{UUID: "MIG-GPU-1/2/0", Parent: "GPU-1", Memory: 9000},
		{UUID: "GPU-long", Model: strings.Repeat("../é", 40), Memory: 9000},
	}}
	for pools, want := range map[string]string{"shared": "shared", "per-gpu": "GPU-l4", "per-model": "nvidia-l4"} {
		gpus := Layout(n, parseConfig(t, "pools: "+pools))
		require.Equal(t, booking.GPU{GPU: wholeL4, Pool: want, Usable: 22906}, gpus[0])
		require.Equal(t, booking.GPU{GPU: p4, Index: 1, Unusable: "older than Volta", UnusableCode: booking.TooOld}, gpus[1])
		require.Equal(t, "no memory figure", gpus[2].Unusable)
		require.Regexp(t, `^MIG-GPU-1_2_0_[0-9a-f]{8}$`, gpus[3].Pool)
		require.Regexp(t, `^[A-Za-z0-9_-]{1,48}$`, gpus[4].Pool)
	}
}
