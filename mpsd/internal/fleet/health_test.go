package fleet

import (
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/refusal"
)

func TestUnmeasuredGPUIsClosedAndKeepsItsPool(t *testing.T) {
	r := newRig(t)
	r.monitor["GPU-b"] = nvml.ERROR_UNKNOWN
	view := r.mustReconcile()
	assert.Nil(t, view.GPUs[1].Closed, "the watchdog has had no time yet")

	r.measurableSince = time.Now().Add(-2 * StaleAfter)
	later := r.mustReconcile()
	assert.Nil(t, later.GPUs[0].Closed)
	requireClosedFor(t, later.GPUs[1], problem.GPUUnmeasured)
	assert.Equal(t, view.Pools, r.mustReconcile().Pools)

	clear(r.monitor)
	assert.Nil(t, r.mustReconcile().GPUs[1].Closed)
}

func TestModeThatWasResetIsSetAgainAndTheFirstIsPutBack(t *testing.T) {
	r := newRig(t)
	r.nvml.cards[0].mode = nvml.COMPUTEMODE_PROHIBITED
	r.mustReconcile()
	r.nvml.cards[0].mode = nvml.COMPUTEMODE_DEFAULT
	g := r.mustReconcile().GPUs[0]
	assert.Equal(t, nvml.COMPUTEMODE_EXCLUSIVE_PROCESS, r.nvml.cards[0].mode)
	assert.Nil(t, g.Closed)
	require.Len(t, g.Findings, 1)
	assert.Equal(t, problem.ComputeModeReset.Code, g.Findings[0].Code)

	r.drain(api.DrainRequest{})
	require.ErrorIs(t, r.reconcile(), ErrNewProcess)
	assert.Equal(t, nvml.COMPUTEMODE_PROHIBITED, r.nvml.cards[0].mode)
}

func TestDrainDuringAReconcileIsNotUndoneByIt(t *testing.T) {
	r := newRig(t)
	r.mustReconcile()
	r.Config.Pools, r.bookings.gpus = config.PerGPU, []string{"GPU-a"}
	r.bookings.onInUse = func() { r.drain(api.DrainRequest{GPUs: []string{"0"}}) }
	assert.Equal(t, refusal.Draining, r.mustReconcile().GPUs[0].Closed.Reason)
}

func TestDeadPoolWithAShareComesBackAsItWas(t *testing.T) {
	r := newRig(t)
	before := r.mustReconcile().Pools[0]
	before.Detach()

	options := r.Options
	options.Config.Pools, options.Config.GPUs = config.PerGPU, config.Selection{Only: []string{"1"}}
	next, err := New(t.Context(), options)
	require.NoError(t, err)
	next.load, r.Fleet, r.bookings.gpus = r.load, next, []string{"GPU-a"}
	pools := r.mustReconcile().Pools
	require.Len(t, pools, 1)
	assert.Equal(t, before.Spec, pools[0].Spec)

	r.bookings.gpus = nil
	assert.Equal(t, "GPU-b", r.mustReconcile().Pools[0].Name())
}

func TestShmWarnsBeforeItFails(t *testing.T) {
	assert.Nil(t, Shm{}.finding(""))
	assert.Nil(t, Shm{89 << 20, 100 << 20}.finding(""))
	assert.Equal(t, problem.Warning, Shm{91 << 20, 100 << 20}.finding("").Severity)
	assert.Equal(t, problem.Failure, Shm{100 << 20, 100 << 20}.finding("").Severity)
}
