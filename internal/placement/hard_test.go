package placement

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/refusal"
)

// cut splits a whole into parts that are multiples of unit, each at least least units.
func cut(r *rand.Rand, whole, parts, unit, least int) []int {
	spare := whole/unit - parts*least
	marks := []int{0, spare}
	for range parts - 1 {
		marks = append(marks, r.IntN(spare+1))
	}
	slices.Sort(marks)
	sizes := make([]int, parts)
	for i := range sizes {
		sizes[i] = (marks[i+1] - marks[i] + least) * unit
	}
	return sizes
}

// fullPod is a kind of pod that is known to fit, as it is made by cutting up the node's GPUs.
type fullPod struct {
	node string
	// Each GPU is cut into parts, which are multiples of unit MiB and take fill percent of it.
	parts, unit, fill int
	compute           bool
}

func (k fullPod) draw(t testing.TB, gpus []booking.GPU, seed uint64) Ask {
	r := rand.New(rand.NewPCG(seed, 0))
	var keys []string
	for g, gpu := range gpus {
		compute := cut(r, k.fill, k.parts, 5, 1)
		for i, memory := range cut(r, int(gpu.Usable)*k.fill/100, k.parts, k.unit, (511+k.unit)/k.unit) {
			keys = append(keys, fmt.Sprintf("c%d-%d.memory=%dMi", g, i, memory))
			if k.compute {
				keys = append(keys, fmt.Sprintf("c%d-%d.compute=%d", g, i, compute[i]))
			}
		}
	}
	return askFor(t, strings.Join(keys, " "))
}

func TestPodsThatFillTheNodeAreGranted(t *testing.T) {
	for _, kind := range []fullPod{
		{"l4x4", 4, 1, 100, true},
		{"l4x4", 8, 1, 100, true},
		{"h100x8", 2, 1, 100, true},
		{"h100x8", 3, 1, 100, false},
		{"h100x8", 4, 1, 100, true},
		{"h100x8", 4, 1024, 100, false},
		{"h100x8", 6, 1024, 100, true},
		{"h100x8", 8, 1024, 100, true},
		{"h100x8", 8, 1, 98, true},
	} {
		t.Run(fmt.Sprint(kind), func(t *testing.T) {
			cfg := config.Default()
			gpus := Layout(loadNode(t, kind.node), cfg)
			for seed := range uint64(30) {
				cfg.Placement = []config.Placement{config.Pack, config.Spread}[seed%2]
				ask := kind.draw(t, gpus, seed)
				shares, err := Place(gpus, cfg, ask)
				require.NoError(t, err, "seed %d", seed)
				trial{gpus, cfg, ask}.requireValid(t, indexes(gpus, shares))
			}
		})
	}
}

// many writes the keys of n containers, which are told their number.
func many(prefix string, n int, keys func(i int) string) string {
	var all []string
	for i := range n {
		for key := range strings.FieldsSeq(keys(i)) {
			all = append(all, fmt.Sprintf("%s%d.%s ", prefix, i, key))
		}
	}
	return strings.Join(all, "")
}

func memoryFrom(base int) func(int) string {
	return func(i int) string { return fmt.Sprintf("memory=%dMi", base+i) }
}

func TestPodsThatAreHardForBacktrackingGetTheirAnswer(t *testing.T) {
	h100s := loadNode(t, "h100x8")
	first := "uuid=" + h100s.GPUs[0].UUID
	firstTwo := first + "," + h100s.GPUs[1].UUID + " gpus=1"
	same := func(keys string) func(int) string { return func(int) string { return keys } }
	for _, tc := range []struct {
		name string
		node node.Node
		keys string
		want refusal.Reason
	}{
		{"17 over a third, among small ones", h100s, many("a", 17, memoryFrom(28000)) + many("b", 47, memoryFrom(600)), refusal.NoSuchGPU},
		{"57 over an eighth", h100s, many("a", 57, memoryFrom(10200)), refusal.NoSuchGPU},
		{"57 over half of a MIG device", migNode(), many("a", 57, memoryFrom(5000)), refusal.NoSuchGPU},
		{"large ones that leave no room beside them", h100s, many("a", 6, memoryFrom(70000)) + many("b", 13, memoryFrom(13000)),
			refusal.NoSuchGPU},
		{"the smallest have too much compute", h100s, many("a", 50, memoryFrom(4000)) + many("b", 9, same("memory=1Gi compute=51")),
			refusal.NoSuchGPU},
		{"the smallest are too many for their GPUs", h100s,
			many("a", 20, memoryFrom(21000)) + many("b", 9, same("memory=20000Mi "+firstTwo)), refusal.NoSuchGPU},
		{"the smallest need the first GPU", h100s, many("a", 20, memoryFrom(21000)) + many("b", 4, same("memory=20000Mi "+first)), ""},
		{"the smallest need the first two", h100s, many("a", 18, memoryFrom(21000)) + many("b", 8, same("memory=20000Mi "+firstTwo)), ""},
		{"the smallest need every GPU", h100s, many("a", 56, memoryFrom(9000)) + many("b", 8, same("memory=1Gi gpus=all")), ""},
		{"64 that each take four GPUs", h100s, many("a", 64, same("fraction=1/32 gpus=4")), ""},
		{"two kinds on several GPUs", h100s, many("a", 11, same("fraction=1/4 gpus=2")) + many("b", 8, same("memory=6Gi gpus=4")),
			refusal.NoSuchGPU},
		{"three kinds, two on several GPUs", h100s, many("a", 6, same("fraction=0.3 gpus=2")) + many("b", 5,
			same("memory=24Gi gpus=2")) + many("c", 9, same("memory=8Gi")), refusal.NoSuchGPU},
		{"four kinds", h100s, many("a", 2, same("fraction=0.3")) + many("b", 7, same("fraction=1/6 gpus=4")) +
			many("c", 6, same("memory=32Gi compute=15")) + many("d", 3, same("memory=6Gi compute=25")), refusal.NoSuchGPU},
		{"two kinds on MIG devices", migNode(),
			many("a", 28, same("memory=4Gi gpus=2 compute=30")) + many("b", 36, same("memory=5Gi compute=25")), ""},
		{"28 that each take two MIG devices", migNode(), many("a", 28, same("fraction=1 gpus=2")), ""},
	} {
		for _, policy := range []string{"pack", "spread"} {
			t.Run(tc.name+"/"+policy, func(t *testing.T) {
				cfg := parseConfig(t, "placement: "+policy)
				_, err := Place(Layout(tc.node, cfg), cfg, askFor(t, tc.keys))
				require.Equal(t, tc.want, reasonOf(err), err)
			})
		}
	}
}

// exactPod is a pod that fills the node to the last MiB, with this many shares on each GPU.
func exactPod(t testing.TB, gpus []booking.GPU, parts int) Ask {
	return fullPod{parts: parts, unit: 1, fill: 100, compute: true}.draw(t, gpus, 2)
}

func TestAnExactFitOf64SharesIsTooComplex(t *testing.T) {
	cfg := config.Default()
	gpus := Layout(loadNode(t, "h100x8"), cfg)
	_, err := Place(gpus, cfg, exactPod(t, gpus, 8))
	require.ErrorContains(t, err, "mpshare: too-complex: the pod's 64 shares ask for 651448Mi and compute 800 in all")
}

// BenchmarkPlace has the usual pod, and pods that use up every step of the search and of the diagnosis.
func BenchmarkPlace(b *testing.B) {
	cfg := parseConfig(b, "namespaces: {team: {memory: 1Ti}}")
	h100s, migs := Layout(loadNode(b, "h100x8"), cfg), Layout(migNode(), cfg)
	h100s[0].Booked.Shares, migs[0].Booked.Shares = 1, 1
	for _, bc := range []struct {
		name string
		gpus []booking.GPU
		ask  Ask
		want refusal.Reason
	}{
		{"usual", h100s, askFor(b, "memory=4Gi compute=25"), ""},
		{"64-containers", h100s, askFor(b, many("a", 64, memoryFrom(9000))), ""},
		{"worst-8-gpus", h100s, exactPod(b, h100s, 8), refusal.TooComplex},
		{"worst-56-mig", migs, askFor(b, many("a", 64, func(i int) string {
			return fmt.Sprintf("memory=%dMi gpus=3 compute=%d", 1920+i*30, 20+i*7%19)
		})), refusal.TooComplex},
	} {
		b.Run(bc.name, func(b *testing.B) {
			b.ReportAllocs()
			var err error
			for b.Loop() {
				_, err = Place(bc.gpus, cfg, bc.ask)
			}
			require.Equal(b, bc.want, reasonOf(err), err)
		})
	}
}
