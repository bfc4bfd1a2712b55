package shares

import (
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

func TestAReleasedPodsSandboxIsNoLongerWatched(t *testing.T) {
	const pods = 40
	self, err := procfs.Self()
	require.NoError(t, err)
	awaitWatches := func(holds func(pidfds int) bool) {
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			targets, err := self.FileDescriptorTargets()
			require.NoError(c, err)
			pidfds := 0
			for _, target := range targets {
				if strings.Contains(target, "pidfd") {
					pidfds++
				}
			}
			assert.True(c, holds(pidfds), "%d pidfds are open", pidfds)
		}, time.Minute, time.Millisecond)
	}
	r := open(t.Context(), t, newHealthyNode(1, 81920), ledger.In(t.TempDir(), "boot"))
	sandbox := api.Sandbox{PID: os.Getpid()}
	pod := func(i int) api.Holder { return api.Holder{Kind: api.KindPod, ID: strconv.Itoa(i)} }

	for i := range pods {
		_, err := r.Book(api.BookRequest{
			Holder: pod(i), Sandbox: sandbox, Container: "app", Annotations: map[string]string{"mpshare.dev/memory": "1Gi"},
		})
		require.NoError(t, err)
	}
	awaitWatches(func(pidfds int) bool { return pidfds >= pods })
	for i := range pods {
		r.Release(api.ReleaseRequest{Holder: pod(i), Sandbox: sandbox})
	}
	awaitWatches(func(pidfds int) bool { return pidfds < pods/2 })
}
