package edits

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/tests/seeded"
)

func TestMain(m *testing.M) { seeded.Main(m, 2000) }

func grantedFraction(share booking.Share, gpus []booking.GPU) string {
	return Container{Env: Env(share, gpus, false)}.values(envGrantedFraction)[0]
}

func TestTheFractionLeavesRoomForTheContext(t *testing.T) {
	for _, tc := range []struct {
		name         string
		memory       size.MiB
		sms, ceiling int
		want         string
	}{
		{"every SM takes 834 MiB", 4096, 132, 100, "0.022"},
		{"a quarter of the SMs takes the least, 512 MiB", 4096, 132, 25, "0.025"},
		{"an unknown count takes 512 MiB", 4096, 0, 100, "0.025"},
		{"the whole card", 143027, 132, 100, "0.993"},
		{"nothing is left", 512, 132, 54, "0.000"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			h200 := []booking.GPU{{GPU: node.GPU{UUID: "GPU-a", Memory: 143155, SMs: tc.sms}}}
			share := booking.Share{Slices: []booking.Slice{{UUID: "GPU-a", Memory: tc.memory}}, Ceiling: tc.ceiling}
			require.Equal(t, tc.want, grantedFraction(share, h200))
		})
	}
}

func TestTheFractionIsTheLargestThatFitsOnEveryGPU(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		kind := rapid.SampledFrom([]string{"GPU", "MIG"}).Draw(t, "kind")
		share := booking.Share{Ceiling: rapid.IntRange(1, 100).Draw(t, "ceiling")}
		var gpus []booking.GPU
		least := size.Max
		for i := range rapid.IntRange(1, 3).Draw(t, "gpus") {
			total := rapid.IntRange(4000, 300_000).Draw(t, "total")
			gpu := node.GPU{UUID: fmt.Sprint(kind, "-", i), Memory: size.MiB(total), SMs: rapid.IntRange(0, 200).Draw(t, "sms")}
			slice := booking.Slice{UUID: gpu.UUID, Memory: size.MiB(rapid.IntRange(1, total).Draw(t, "memory"))}
			gpus, share.Slices, least = append(gpus, booking.GPU{GPU: gpu}), append(share.Slices, slice), min(least, slice.Memory)
		}
		// In thousandths of a MiB, so that nothing is rounded.
		fits := func(thousandths int) bool {
			for i, gpu := range gpus {
				limit := share.Slices[i].Memory
				if kind == "MIG" {
					limit = least
				}
				if thousandths*int(gpu.Memory)+max(512_000, 240_000+4500*(gpu.SMs*share.Ceiling/100)) > int(limit)*1000 {
					return false
				}
			}
			return true
		}
		thousandths, err := strconv.Atoi(strings.Replace(grantedFraction(share, gpus), ".", "", 1))
		require.NoError(t, err)
		require.True(t, thousandths == 0 || fits(thousandths), "%d is too much", thousandths)
		require.False(t, fits(thousandths+1), "%d is too little", thousandths)
	})
}
