package fleet

import (
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/refusal"
)

func (r rig) drain(req api.DrainRequest) {
	_, err := r.Drain(req)
	require.NoError(r.t, err)
}

func requireClosedFor(t *testing.T, g GPU, kind problem.Kind) {
	t.Helper()
	require.NotNil(t, g.Closed)
	require.Len(t, g.Findings, 1)
	require.Equal(t, kind.Code, g.Findings[0].Code)
}

func TestPoolWithAShareIsNeverStopped(t *testing.T) {
	for name, change := range map[string]func(rig){
		"a drain":          func(r rig) { r.drain(api.DrainRequest{}) },
		"a partial drain":  func(r rig) { r.drain(api.DrainRequest{GPUs: []string{"1"}}) },
		"other pools":      func(r rig) { r.Config.Pools = config.PerGPU },
		"fewer GPUs":       func(r rig) { r.Config.GPUs = config.Selection{Only: []string{"1"}} },
		"a critical Xid":   func(r rig) { r.nvml.events.queue = []nvml.EventData{{Device: r.nvml.cards[0], EventData: 48}} },
		"a driver upgrade": func(r rig) { installNVML(r.t, r.Config.DriverRoot, "590.1") },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			pool := r.mustReconcile().Pools[0]
			r.bookings.gpus = []string{"GPU-a"}
			change(r)
			require.Contains(t, r.mustReconcile().Pools, pool)
			assert.Equal(t, nvml.COMPUTEMODE_EXCLUSIVE_PROCESS, r.nvml.cards[0].mode)

			r.bookings.gpus = nil
			if err := r.reconcile(); err != nil {
				require.ErrorIs(t, err, ErrNewProcess)
			}
			assert.NotContains(t, r.pools, pool, "once it is empty, it changes")
		})
	}
}

func TestShareBookedAsItsPoolClosesKeepsThePool(t *testing.T) {
	r := newRig(t)
	pool := r.mustReconcile().Pools[0]
	r.Config.Pools = config.PerGPU
	r.bookings.onInUse = func() { r.bookings.gpus = []string{"GPU-a"} }
	require.Contains(t, r.mustReconcile().Pools, pool)
}

func TestDrainPutsEachModeBack(t *testing.T) {
	r := newRig(t)
	r.nvml.cards[1].mode = nvml.COMPUTEMODE_PROHIBITED
	assert.True(t, r.mustReconcile().GPUs[1].Exclusive)

	r.drain(api.DrainRequest{})
	assert.Equal(t, refusal.Draining, r.View().GPUs[0].Closed.Reason, "it is closed before the next reconcile")
	require.ErrorIs(t, r.reconcile(), ErrNewProcess)
	assert.Equal(t, nvml.COMPUTEMODE_DEFAULT, r.nvml.cards[0].mode)
	assert.Equal(t, nvml.COMPUTEMODE_PROHIBITED, r.nvml.cards[1].mode)
}

func TestNeitherDrainEndsTheOther(t *testing.T) {
	r := newRig(t)
	r.mustReconcile()
	r.drain(api.DrainRequest{For: "a driver upgrade"})
	r.drain(api.DrainRequest{Undo: true})
	assert.True(t, r.View().Drained)

	r.drain(api.DrainRequest{GPUs: []string{"GPU-b"}})
	r.drain(api.DrainRequest{For: "a driver upgrade", Undo: true})
	view := r.mustReconcile()
	assert.Equal(t, []bool{false, true}, []bool{view.GPUs[0].Draining, view.GPUs[1].Draining})
}

func TestGPUThatOthersUseIsLeftAlone(t *testing.T) {
	r := newRig(t)
	r.nvml.cards[0].processes = []nvml.ProcessInfo{{Pid: 1}}
	view := r.mustReconcile()
	requireClosedFor(t, view.GPUs[0], problem.GPUInUse)
	assert.Equal(t, []string{"GPU-b"}, view.Pools[0].GPUs)
	assert.Equal(t, nvml.COMPUTEMODE_DEFAULT, r.nvml.cards[0].mode)

	r.nvml.cards[0].processes = nil
	assert.Equal(t, []string{"GPU-a", "GPU-b"}, r.mustReconcile().Pools[0].GPUs)
}

func TestFailedCardClosesItselfAlone(t *testing.T) {
	r := newRig(t)
	r.mustReconcile()
	r.nvml.events.queue = []nvml.EventData{{Device: r.nvml.cards[0], EventData: 109}, {Device: r.nvml.cards[1], EventData: 69}}
	view := r.mustReconcile()
	requireClosedFor(t, view.GPUs[0], problem.GPUXid)
	assert.Nil(t, view.GPUs[1].Closed)

	r.drain(api.DrainRequest{Undo: true})
	r.nvml.cards[1].lost = true
	view = r.mustReconcile()
	assert.Nil(t, view.GPUs[0].Closed)
	requireClosedFor(t, view.GPUs[1], problem.GPULost)
	assert.Equal(t, "GPU-b", view.GPUs[1].UUID)
}

func TestOnlyAnotherVersionClosesANodeWithShares(t *testing.T) {
	r := newRig(t)
	r.mustReconcile()
	r.bookings.gpus = []string{"GPU-a"}
	installNVML(t, r.Config.DriverRoot, "580.1")
	assert.Nil(t, r.mustReconcile().GPUs[0].Closed)
	installNVML(t, r.Config.DriverRoot, "590.1")
	requireClosedFor(t, r.mustReconcile().GPUs[0], problem.GPUNotReady)
}
