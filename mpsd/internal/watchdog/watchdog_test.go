package watchdog

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/mps"
)

func TestWhatEachModeKills(t *testing.T) {
	for mode, want := range map[config.Enforcement][]string{
		config.Report: nil, config.Protect: {"newest", "second"}, config.Strict: {"harmless", "newest", "second"},
	} {
		t.Run(string(mode), func(t *testing.T) {
			n := newFakeNode(t, mode)
			n.book("sound", 5000, "GPU-0")
			n.book("greedy", 5000, "GPU-0")
			n.book("roomy", 1000, "GPU-1")
			n.book("unknown", 1000, "GPU-1")
			n.run("oldest", "greedy", client(4000), "GPU-0")
			n.run("second", "greedy", client(2000), "GPU-0")
			n.run("newest", "greedy", client(500), "GPU-0")
			n.run("within its slack", "sound", client(5002), "GPU-0")
			n.run("outsider", "", client(9000), "GPU-0")
			n.run("harmless", "roomy", client(2000), "GPU-1")
			n.run("large", "unknown", client(9000), "GPU-1")
			n.run("has no figure", "unknown", gpu.Process{Unknown: true}, "GPU-1")

			assert.Equal(t, want, n.enforce())
			assert.Len(t, n.terminated, len(want), "each one's work was stopped first")
			report := n.watchdog.Report()
			assert.Len(t, report.Kills, len(want))
			assert.Equal(t, min(len(want), 2), report.Overruns[ShareID{Holder: n.holders[1].Key()}])
			require.Len(t, n.outsiders, 1)
			assert.EqualValues(t, 9000, n.outsiders[0].Memory)

			n.holders = nil
			n.enforce()
			assert.Empty(t, n.watchdog.Report().Overruns, "a count goes with its share")
		})
	}
}

func TestAKillForOneGPUCountsOnTheOthers(t *testing.T) {
	n := newFakeNode(t, config.Strict)
	n.book("pair", 1000, "GPU-0", "GPU-1")
	n.run("on both", "pair", client(2000), "GPU-0", "GPU-1")
	n.run("newer", "pair", client(500), "GPU-1")
	assert.Equal(t, []string{"on both"}, n.enforce())
}

func TestAFaultKillsTheClientsThatItHit(t *testing.T) {
	n := newFakeNode(t, config.Report)
	n.book("a", 5000, "GPU-0", "GPU-1")
	n.run("hit", "a", client(100), "GPU-0")
	n.run("hit outsider", "", client(100), "GPU-0")
	n.run("graphics", "a", gpu.Process{Memory: 100}, "GPU-0")
	n.run("other GPU", "a", client(100), "GPU-1")
	n.unlisted = []int{n.run("unlisted", "a", client(100))}
	n.await(func() bool { return n.names["unlisted"].Age() > 20*time.Millisecond })
	n.state.FaultedAt = time.Now()
	assert.Empty(t, n.enforce(), "no Xid says yet which GPU it is")

	n.erred = "GPU-0"
	assert.Equal(t, []string{"hit", "hit outsider"}, n.enforce())
	assert.Empty(t, n.terminated, "a faulted server can't stop work")

	n.state.FaultedAt = time.Now().Add(-time.Hour)
	assert.Equal(t, []string{"hit", "hit outsider", "unlisted"}, n.enforce(), "a client that is younger than the fault is spared")
}

func TestOnlyASharesProcessThatKeepsMPSOffItsGPUIsABypasser(t *testing.T) {
	n := newFakeNode(t, config.Report)
	n.view.GPUs[1].Exclusive = false
	n.book("a", 5000, "GPU-0", "GPU-1")
	n.run("bypasser", "a", gpu.Process{Compute: true}, "GPU-0")
	n.run("outsider", "", gpu.Process{Compute: true}, "GPU-0")
	n.run("graphics", "a", gpu.Process{}, "GPU-0")
	n.run("in the default mode", "a", gpu.Process{Compute: true}, "GPU-1")
	assert.Empty(t, n.enforce(), "MPS is up")

	n.state = mps.State{Problem: errors.New("the server can't start")}
	assert.Equal(t, []string{"bypasser"}, n.enforce())
	assert.Equal(t, api.CauseBypass, n.watchdog.Report().Kills[0].Cause)
	assert.True(t, n.retried)
}

func TestABlockedKillDelaysNeitherMeasurementsNorOtherGPUs(t *testing.T) {
	n := newFakeNode(t, config.Strict)
	n.book("stuck", 1000, "GPU-0")
	n.book("greedy", 1000, "GPU-1")
	n.run("sibling", "stuck", client(900), "GPU-0")
	stuck := n.run("stuck", "stuck", client(900), "GPU-0")
	n.run("first", "greedy", client(2000), "GPU-1")
	n.run("second", "greedy", client(2000), "GPU-1")
	unblock := make(chan struct{})
	n.onTerminate = func(pid int) {
		if pid == stuck {
			<-unblock
		}
	}
	var measurements atomic.Int32
	n.onMeasure = func() { measurements.Add(1) }
	var running sync.WaitGroup
	running.Go(func() { n.watchdog.Run(t.Context()) })
	t.Cleanup(running.Wait)
	awaitMeasurements := func() {
		enough := measurements.Load() + 3
		n.await(func() bool {
			n.watchdog.remeasure.Fire()
			return measurements.Load() >= enough
		})
	}

	n.await(func() bool { return len(n.gone()) == 2 })
	awaitMeasurements()
	assert.Equal(t, []string{"first", "second"}, n.gone())
	assert.Empty(t, n.watchdog.Report().Usage["GPU-1"])

	close(unblock)
	n.await(func() bool { return len(n.gone()) >= 3 })
	awaitMeasurements()
	assert.Equal(t, []string{"first", "second", "stuck"}, n.gone(), "the measurements from before the kill are not acted on")
	n.mu.Lock()
	defer n.mu.Unlock()
	assert.Len(t, n.terminated, 3)
}

func TestEvictStopsWorkBeforeItSignals(t *testing.T) {
	n := newFakeNode(t, config.Report)
	n.book("drained", 1000, "GPU-0")
	n.book("other", 1000, "GPU-1")
	drained := n.run("drained", "drained", client(100), "GPU-0")
	n.run("other", "other", client(100), "GPU-1")
	n.onTerminate = func(int) { assert.Empty(t, n.gone()) }
	n.watchdog.Evict(t.Context(), n.holders[:1])
	assert.Equal(t, []string{"drained"}, n.gone())
	assert.Equal(t, []int{drained}, n.terminated)
	assert.Equal(t, api.CauseDrain, n.watchdog.Report().Kills[0].Cause)
}
