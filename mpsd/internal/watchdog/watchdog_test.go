package watchdog

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/mps"
	"mpshare.dev/mpshare/mpsd/internal/shares"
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
			outsiders := slices.DeleteFunc(n.outsiders, func(o shares.Outsider) bool { return o.InShare })
			require.Len(t, outsiders, 1)
			assert.EqualValues(t, 9000, outsiders[0].Memory)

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
	n.onTerminate = func(_ context.Context, pid int) {
		if pid == stuck {
			<-unblock
		}
	}
	n.start()

	n.await(func() bool { return len(n.gone()) == 2 })
	n.awaitRounds("GPU-0", "GPU-1")
	assert.Equal(t, []string{"first", "second"}, n.gone())
	assert.Empty(t, n.watchdog.Report().Usage["GPU-1"])

	close(unblock)
	n.await(func() bool { return len(n.gone()) >= 3 })
	n.awaitRounds("GPU-0", "GPU-1")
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
	n.onTerminate = func(context.Context, int) { assert.Empty(t, n.gone()) }
	n.start()
	n.watchdog.Evict(t.Context(), n.holders[:1])
	assert.Equal(t, []string{"drained"}, n.gone())
	assert.Equal(t, []int{drained}, n.terminated)
	assert.Equal(t, api.CauseDrain, n.watchdog.Report().Kills[0].Cause)
}

func TestOnlyAnEvictionGoesOnAfterARestart(t *testing.T) {
	n := newFakeNode(t, config.Report)
	n.book("drained", 1000, "GPU-0")
	n.book("stopping", 1000, "GPU-0")
	n.run("drained", "drained", client(100), "GPU-0")
	n.run("in its grace period", "stopping", client(100), "GPU-0")
	n.holders[0].Stopped, n.holders[1].Stopped = true, true
	n.holders[0].Containers[0].Evicted = api.CauseDrain
	n.start()
	n.await(func() bool { return len(n.gone()) > 0 })
	n.awaitRounds("GPU-0")
	assert.Equal(t, []string{"drained"}, n.gone())
}

func TestAGPUThatHangsHoldsUpNoOther(t *testing.T) {
	n := newFakeNode(t, config.Strict)
	n.book("greedy", 1000, "GPU-1")
	n.run("over", "greedy", client(2000), "GPU-1")
	n.onList = func(uuid string) error {
		if uuid == "GPU-0" {
			<-t.Context().Done()
		}
		return nil
	}
	n.start()
	n.await(func() bool { return len(n.gone()) == 1 })
	at, _ := n.watchdog.Measured("GPU-0")
	assert.Zero(t, at)
}

func TestOldFiguresAreKeptAndNeverActedOn(t *testing.T) {
	for name, fail := range map[string]func(*fakeNode){
		"the list fails":   func(n *fakeNode) { n.onList = func(string) error { return gpu.ErrHung } },
		"the driver fails": func(n *fakeNode) { n.watchdog.driverOf = driverOf },
	} {
		t.Run(name, func(t *testing.T) {
			n := newFakeNode(t, config.Protect)
			n.book("greedy", 1000, "GPU-0")
			n.run("harmless", "greedy", client(5000), "GPU-0")
			n.run("outsider", "", client(500), "GPU-0")
			require.Empty(t, n.enforce())
			measured, err := n.watchdog.Measured("GPU-0")
			require.NoError(t, err)

			fail(n)
			n.book("late", 9000, "GPU-0")
			n.watchdog.Enforcement = config.Strict
			assert.Empty(t, n.enforce())
			assert.Len(t, n.watchdog.Report().Usage["GPU-0"], 2)
			assert.Len(t, n.outsiders, 1)
			at, err := n.watchdog.Measured("GPU-0")
			require.Error(t, err)
			assert.Equal(t, measured, at)
		})
	}
}

func TestASlowTerminateIsNotWaitedForOnAnIdleGPU(t *testing.T) {
	n := newFakeNode(t, config.Strict)
	n.book("greedy", 1000, "GPU-0")
	n.run("over", "greedy", client(2000), "GPU-0")
	n.busy = 0
	ended := make(chan error, 1)
	n.onTerminate = func(ctx context.Context, _ int) {
		<-ctx.Done()
		ended <- ctx.Err()
	}
	n.start()
	require.ErrorIs(t, <-ended, context.Canceled, "and not at its deadline")
	n.await(func() bool { return len(n.gone()) == 1 })
}

func TestAConfigChangeMakesNoVictim(t *testing.T) {
	for name, tc := range map[string]struct{ usable, reserve size.MiB }{
		"gpus leaves it out":                        {0, 128},
		"gpus leaves it out, with an older record":  {0, 0},
		"less is usable than is booked":             {5000, 128},
		"less than is booked, with an older record": {5000, 0},
		"less than is used, with an older record":   {7000, 0},
		"less is usable than is used":               {7000, 128},
	} {
		t.Run(name, func(t *testing.T) {
			n := newFakeNode(t, config.Protect)
			n.view.GPUs[0].Usable = tc.usable
			n.book("sound", 5000, "GPU-0")
			n.book("greedy", 1000, "GPU-0")
			n.run("harmless", "greedy", client(5000), "GPU-0")
			n.holders[1].Containers[0].Reserve = tc.reserve
			assert.Empty(t, n.enforce())

			n.run("harmful", "greedy", client(100), "GPU-0")
			assert.Equal(t, []string{"harmful"}, n.enforce())
		})
	}
}

func TestOnlyAReplacementMakesAnotherOffence(t *testing.T) {
	w := New(Options{})
	owner := &Owner{Container: ledger.Container{Process: proc.ID{PID: 1}}}
	young := func() Process { return Process{Info: proc.Info{ID: proc.ID{Start: proc.Now()}}, Owner: owner} }
	old := young()
	old.Start -= 1000
	stops := func(p Process, ago ...time.Duration) bool {
		w.offences[owner.Container.Process] = nil
		for _, d := range ago {
			w.offences[owner.Container.Process] = append(w.offences[owner.Container.Process], time.Now().Add(-d))
		}
		return w.countOffence(p)
	}
	assert.True(t, stops(young(), 30*time.Second, 5*time.Second))
	assert.False(t, stops(young(), 5*time.Second), "a second offence")
	assert.False(t, stops(young(), 2*time.Minute, 5*time.Second), "a rare repeat")
	assert.False(t, stops(old, 6*time.Second, 5*time.Second), "it was started with the others")
}
