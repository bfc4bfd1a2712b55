package placement

import (
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/refusal"
)

func TestAServerOfItsOwn(t *testing.T) {
	const tooSmall = "too little for an MPS server of its own (80Mi) and a CUDA context (201Mi); ask for at least 281Mi"
	for _, tc := range []struct {
		name, config, keys string
		reason             refusal.Reason
		says               string
	}{
		{"not allowed", "allowIsolation: false", "a.memory=4Gi a.isolation=server", refusal.NotAllowed,
			"allowIsolation: false; drop mpshare.dev/a.isolation"},
		{"not allowed at any size", "allowIsolation: false", "memory=1Mi isolation=server", refusal.NotAllowed, "allowIsolation"},
		{"shared is always allowed", "allowIsolation: false", "memory=4Gi isolation=shared", "", ""},
		{"too small", "minMemory: 1Mi", "memory=280Mi isolation=server", refusal.InvalidRequest, tooSmall},
		{"under both limits, it is told the higher", "minMemory: 200Mi", "memory=100Mi isolation=server", refusal.InvalidRequest, tooSmall},
		{"minMemory is the higher", "", "memory=100Mi isolation=server", refusal.InvalidRequest, "under minMemory; ask for at least 512Mi"},
		{"just enough", "minMemory: 1Mi", "memory=281Mi isolation=server", "", ""},
	} {
		t.Run(tc.name, func(t *testing.T) {
			_, _, onNode := situation{node: "t4", config: tc.config, keys: tc.keys}.place(t)
			for _, err := range []error{onNode, CheckRequests(askFor(t, tc.keys), parseConfig(t, tc.config))} {
				require.Equal(t, tc.reason, reasonOf(err), err)
				if tc.reason != "" {
					require.ErrorContains(t, err, tc.says)
				}
			}
		})
	}
	_, _, err := situation{node: "t4", config: "minMemory: 1Mi", keys: "memory=1% isolation=server"}.place(t)
	require.ErrorContains(t, err, "which is 152Mi on GPU 0 (Tesla T4) and "+tooSmall)
}

func TestItsServersMemoryIsBookedButNoRoomForAContext(t *testing.T) {
	_, shares, err := situation{node: "h100x8", keys: "memory=512Mi isolation=server"}.place(t)
	require.NoError(t, err)
	require.True(t, shares[0].OwnServer)
	require.EqualValues(t, 512, shares[0].Memory())
	require.Equal(t, 40, shares[0].Ceiling, "432Mi holds 53 of 132 SMs")
}
