package watchdog

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/shares"
)

// awaitRoom is the gate of the last share that was booked.
func (n *fakeNode) awaitRoom(first bool, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(n.t.Context(), timeout)
	defer cancel()
	h := n.holders[len(n.holders)-1]
	return n.watchdog.AwaitRoom(ctx, shares.Admission{Holder: h.Holder, Share: h.Shares[0], First: first})
}

func TestANewShareWaitsUntilTheOverrunnerHasGone(t *testing.T) {
	for mode, want := range map[config.Enforcement][]string{config.Protect: {"over"}, config.Report: nil} {
		n := newFakeNode(t, mode)
		n.book("greedy", 1000, "GPU-0")
		n.run("over", "greedy", client(9000), "GPU-0")
		n.book("new", 5000, "GPU-0")
		n.start()
		require.NoError(t, n.awaitRoom(true, time.Minute))
		assert.Equal(t, want, n.gone())
	}
}

func TestANewShareWaitsUntilTheDriverHasReleasedItsRoom(t *testing.T) {
	n := newFakeNode(t, config.Protect)
	n.keepsMemory.Store(true)
	n.run("ended", "", client(9000), "GPU-0")
	require.NoError(t, n.names["ended"].Signal(os.Kill))
	n.names["ended"].Wait(t.Context())
	n.book("new", 5000, "GPU-0")
	n.start()
	n.awaitRounds("GPU-0")
	require.ErrorContains(t, n.awaitRoom(true, time.Second), "the driver has yet to release 9000Mi")

	n.keepsMemory.Store(false)
	require.NoError(t, n.awaitRoom(false, time.Minute))
}

func TestOnlyAShareThatHasRunStartsWithNoFigures(t *testing.T) {
	for name, tc := range map[string]struct {
		mode           config.Enforcement
		first, refused bool
	}{
		"a new share": {config.Protect, true, true}, "a restart": {config.Protect, false, false}, "report": {config.Report, true, false},
	} {
		t.Run(name, func(t *testing.T) {
			n := newFakeNode(t, tc.mode)
			n.book("a", 5000, "GPU-0")
			n.onList = func(string) error { return gpu.ErrHung }
			n.start()
			for _, first := range []bool{tc.first, false} { // The runtime tries again.
				if err := n.awaitRoom(first, 300*time.Millisecond); tc.refused {
					require.ErrorContains(t, err, "the GPU can't be measured")
				} else {
					require.NoError(t, err)
				}
			}
		})
	}
}
