package placement

import (
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/refusal"
)

func TestProportionalComputeFollowsTheGPUThatIsChosen(t *testing.T) {
	for _, tc := range []struct {
		name, keys string
		before     []string
		want       int
	}{
		{"the T4", "memory=4Gi", nil, 26},
		{"the L4, as the T4 has too little compute left", "memory=4Gi", []string{"memory=1Gi compute=80"}, 17},
		{"over both, the lesser", "memory=4Gi gpus=2", nil, 17},
	} {
		t.Run(tc.name, func(t *testing.T) {
			_, shares, err := situation{node: "t4", extra: []node.GPU{wholeL4}, before: tc.before, keys: tc.keys + " compute=proportional"}.place(t)
			require.NoError(t, err)
			require.Equal(t, []int{tc.want, tc.want}, []int{shares[0].Compute, shares[0].Ceiling})
		})
	}
}

func TestARefusalSaysWhatProportionalComesTo(t *testing.T) {
	_, _, err := situation{node: "t4", before: []string{"memory=1Gi compute=80"}, keys: "memory=4Gi compute=proportional"}.place(t)
	require.Equal(t, refusal.NoCapacity, reasonOf(err))
	require.ErrorContains(t, err, "asks for 4096Mi and compute 26 (proportional) on 1 GPU")
	require.ErrorContains(t, err, "only compute 20 left")

	_, _, err = situation{node: "t4", extra: []node.GPU{wholeL4}, keys: "memory=20Gi gpus=2 compute=proportional"}.place(t)
	require.ErrorContains(t, err, "20480Mi and proportional compute on 2 GPUs; only 1 can hold that")
}
