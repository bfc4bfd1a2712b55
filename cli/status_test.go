package cli

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
)

func TestIsolationIsShownOnceAShareHasAServerOfItsOwn(t *testing.T) {
	status := oneGPUWith(nil, "train", "serve", "notebook")
	assert.NotContains(t, shareTable(status), "ISOLATION")

	status.Shares[1].Isolation, status.Shares[1].Servers = booking.IsolationServer, []api.PoolStatus{{Ready: true}}
	status.Shares[2].Isolation, status.Shares[2].Servers = booking.IsolationServer, []api.PoolStatus{{}}
	assert.Regexp(t, `ISOLATION +RUNNING\ntrain .* shared +app\nserve .* server +app\nnotebook .* server \(not ready\) +app\n$`,
		shareTable(status))
	lines := topFrame(status, unbounded)[topHeadingLines+1:]
	assert.Regexp(t, `^  train +▒`, lines[0].text)
	assert.Regexp(t, `^  serve \(own server\) +▒`, lines[1].text)
}
