package placement

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/size"
)

func TestACeilingIsLoweredUntilTheContextFits(t *testing.T) {
	h200 := node.GPU{UUID: "GPU-h200", Memory: 143155, SMs: 132}
	unknown := node.GPU{UUID: "GPU-x", Memory: 143155}
	bigMIG, smallMIG := node.GPU{UUID: "MIG-big", Memory: 71000, SMs: 100}, node.GPU{UUID: "MIG-small", Memory: 10128, SMs: 16}
	for _, tc := range []struct {
		name                  string
		gpus                  []node.GPU
		keys                  string
		booked, ceiling, from int
	}{
		{"512Mi holds 71 SMs", []node.GPU{h200}, "memory=512Mi", 0, 54, 100},
		{"what is booked stays", []node.GPU{h200}, "memory=512Mi compute=80", 80, 54, 80},
		{"a low ceiling stays", []node.GPU{h200}, "memory=512Mi compute=54", 54, 54, 0},
		{"786Mi holds them all", []node.GPU{h200}, "memory=786Mi", 0, 100, 0},
		{"785Mi does not", []node.GPU{h200}, "memory=785Mi", 0, 99, 100},
		{"a small card needs no lowering", []node.GPU{wholeL4}, "memory=512Mi", 0, 100, 0},
		{"an unknown count is never lowered", []node.GPU{unknown}, "memory=100Mi", 0, 100, 0},
		{"never under two SMs", []node.GPU{h200}, "memory=100Mi", 0, 2, 100},
		{"a raised ceiling is not a lowered one", []node.GPU{h200}, "memory=100Mi compute=1", 1, 2, 0},
		{"the largest of unlike GPUs decides", []node.GPU{wholeL4, h200}, "memory=512Mi gpus=2", 0, 54, 100},
		{"the smallest keeps its two SMs", []node.GPU{h200, wholeL4}, "memory=201Mi gpus=2", 0, 4, 100},
		{"an unknown count keeps its 20", []node.GPU{h200, unknown}, "memory=201Mi gpus=2", 0, 20, 100},
		{"MIG devices have the least limit in common", []node.GPU{bigMIG, smallMIG}, "memory=5% gpus=2", 0, 68, 100},
	} {
		t.Run(tc.name, func(t *testing.T) {
			cfg := parseConfig(t, "minMemory: 1Mi")
			shares, err := Place(Layout(node.Node{GPUs: tc.gpus}, cfg), cfg, askFor(t, tc.keys))
			require.NoError(t, err)
			require.Equal(t, []int{tc.booked, tc.ceiling, tc.from}, []int{shares[0].Compute, shares[0].Ceiling, shares[0].CeilingLoweredFrom})
		})
	}
}

func TestTheCeilingIsTheHighestThatFitsAndKeepsTwoSMs(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		cfg := config.Default()
		cfg.MinMemory = 1
		var n node.Node
		for i := range rapid.IntRange(1, 3).Draw(t, "gpus") {
			sms := rapid.OneOf(rapid.Just(0), rapid.IntRange(2, 200)).Draw(t, "sms")
			n.GPUs = append(n.GPUs, node.GPU{UUID: fmt.Sprint("GPU-", i), Memory: 9000, SMs: sms})
		}
		memory, compute := rapid.IntRange(1, 1200).Draw(t, "memory"), rapid.IntRange(1, 100).Draw(t, "compute")
		shares, err := Place(Layout(n, cfg), cfg, askFor(t, fmt.Sprintf("memory=%dMi compute=%d gpus=all", memory, compute)))
		require.NoError(t, err)

		var safe []int // The ceilings under which no client crashes, in rising order.
		fits := map[int]bool{}
		for ceiling := 1; ceiling <= 100; ceiling++ {
			enough := true
			fits[ceiling] = true
			for _, gpu := range n.GPUs {
				sms := gpu.SMs * ceiling / 100
				enough = enough && (sms >= 2 || gpu.SMs == 0 && ceiling >= 20)
				fits[ceiling] = fits[ceiling] && (gpu.SMs == 0 || 2*memory >= 384+9*sms)
			}
			if enough {
				safe = append(safe, ceiling)
			}
		}
		requested, want := max(compute, safe[0]), safe[0]
		for _, ceiling := range safe {
			if ceiling <= requested && fits[ceiling] {
				want = ceiling
			}
		}
		share := shares[0]
		require.Equal(t, want, share.Ceiling)
		if want < requested {
			require.Equal(t, requested, share.CeilingLoweredFrom)
		} else {
			require.Zero(t, share.CeilingLoweredFrom)
		}
		require.Equal(t, compute, share.Compute)
		require.Equal(t, size.MiB(memory*len(n.GPUs)), share.Memory())
	})
}
