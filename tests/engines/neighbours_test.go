//go:build node

package engines

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
	"mpshare.dev/mpshare/tests/simulator"
)

func testOwnServer(t *testing.T, n *harness.Node, e engine) {
	job := asking("MPSHARE_MEMORY=4Gi", "MPSHARE_ISOLATION=server")
	job.user = "1000"
	app := run(t, n, e, job)
	assert.Contains(t, app.exec("sh", "-c", "env -i $(which gpu-client) --alloc 4Gi 2>&1").Stdout, "the MPS limit of 4016Mi")
}

// testBusyKill has the engine kill the client, as `docker kill` does. The fault would come whether or not it had a neighbour.
func testBusyKill(t *testing.T, n *harness.Node, e engine) {
	job := quarter()
	job.command = []string{"gpu-client", "--busy", "--hold", "inf"}
	app := run(t, n, e, job)
	pid := app.pid()
	n.AwaitGuarded(pid)
	e.remove(n, app.name)
	var state simulator.Status
	n.Until("the guardian has let go", func() bool {
		require.NoError(t, json.Unmarshal([]byte(n.Must("gpusim", "status")), &state))
		return !slices.ContainsFunc(state.GPUs[0].Processes, func(p simulator.Process) bool { return p.PID == pid })
	})
	assert.Zero(t, state.ServerFaults)
}
