//go:build node

package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
)

func TestDefaultsGiveACeilingAndAPriority(t *testing.T) {
	const ceiling, priority = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_MPS_CLIENT_PRIORITY"
	options := harness.Options{GPUs: "t4", Config: "defaults: {compute: proportional, priority: low}\nallowIsolation: false"}
	onNode(t, options, func(t *testing.T, n *harness.Node) {
		limits := func(app *harness.Instance) []string { env := app.Env(); return []string{env[ceiling], env[priority]} }
		plain := askingPod(n, "plain", "memory=4Gi")
		app := plain.Run(harness.Container{Name: "app"})
		assert.Equal(t, []string{"26", "1"}, limits(app))
		assert.Contains(t, app.Must("gpu-client", "--alloc", "3Gi"), "mps=true")
		assert.Equal(t, []string{"50", "0"}, limits(askingPod(n, "own", "memory=1Gi", "compute=50", "priority=normal").Run(harness.Container{})))
		assert.Equal(t, []string{"10", "1"}, limits(askingPod(n, "part", "fraction=0.1").Run(harness.Container{})))
		assert.NotContains(t, n.RunPod(harness.Pod{Name: "bystander"}).Run(harness.Container{}).Env(), ceiling)
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Equal(c, 86, status.GPUs[0].Booked.Compute) })

		_, err := askingPod(n, "late", "memory=4Gi").TryRun(harness.Container{})
		harness.RequireRefused(t, err, refusal.NoCapacity, "compute 26 (proportional)", "only compute 14 left")
		_, err = askingPod(n, "apart", "memory=1Gi", "isolation=server").TryRun(harness.Container{})
		harness.RequireRefused(t, err, refusal.NotAllowed, "allowIsolation: false")
		assert.Contains(t, n.Must("mpshare", "run", "--memory=1Gi", "env"), ceiling+"=6\n")

		n.Reconfigure("")
		n.AwaitReady()
		app.Stop()
		require.Equal(t, []string{"26", "1"}, limits(plain.Run(harness.Container{Name: "app"})), "a restart keeps what was booked")
		assert.Equal(t, []string{"100", "0"}, limits(askingPod(n, "new", "memory=1Gi").Run(harness.Container{})))
		assert.Contains(t, n.Must("mpshare", "run", "--memory=1Gi", "--compute=proportional", "env"), ceiling+"=6\n")
		assert.Contains(t, n.Must("env", "MPSHARE_COMPUTE=proportional", "mpshare", "run", "--memory=1Gi", "env"), ceiling+"=6\n")
	})
}
