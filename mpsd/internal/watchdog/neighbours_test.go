package watchdog

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/mpsd/internal/canary"
)

func (n *fakeNode) kill(name string) {
	require.NoError(n.t, n.names[name].Signal(os.Kill))
	n.names[name].Wait(n.t.Context())
}

func TestAKilledClientIsLetGoOnlyIfItsWorkWasStopped(t *testing.T) {
	for _, terminateErr := range []error{nil, errors.New("no daemon")} {
		n := newFakeNode(t, config.Protect)
		n.keepsMemory.Store(true)
		n.terminateErr = terminateErr
		n.book("sound", 9000, "GPU-0")
		n.book("greedy", 1000, "GPU-0")
		n.run("over", "greedy", client(2000), "GPU-0")
		n.onTerminate = func(context.Context, int) { n.await(func() bool { return n.guardian.has(n.names["over"]) }) }
		n.start()
		n.await(func() bool { return len(n.gone()) == 1 })
		if terminateErr == nil {
			n.await(func() bool { return !n.guardian.has(n.names["over"]) })
		} else {
			require.Never(t, func() bool { return !n.guardian.has(n.names["over"]) }, 3*guardInterval, time.Millisecond)
		}
	}
}

func TestWithNeitherMPSNorGuardianAClientIsSuspendedFirst(t *testing.T) {
	n := newFakeNode(t, config.Strict)
	n.terminateErr, n.guardian.off = errors.New("no daemon"), true
	n.book("greedy", 1000, "GPU-0")
	process, err := procfs.NewProc(n.run("over", "greedy", client(2000), "GPU-0"))
	require.NoError(t, err)
	n.start()
	n.await(func() bool {
		stat, err := process.Stat()
		return err == nil && stat.State == "T"
	})
	n.await(func() bool { return len(n.gone()) == 1 })
}

func TestOneIdleGPUDoesNotCutTerminateShort(t *testing.T) {
	n := newFakeNode(t, config.Strict)
	n.book("pair", 1000, "GPU-0", "GPU-1")
	n.run("over", "pair", client(2000), "GPU-0")
	n.idle = []string{"GPU-0"}
	ended := make(chan error, 1)
	n.onTerminate = func(ctx context.Context, _ int) {
		ctx, cancel := context.WithTimeout(ctx, 3*idleTimeout)
		defer cancel()
		<-ctx.Done()
		ended <- ctx.Err()
	}
	n.start()
	require.ErrorIs(t, <-ended, context.DeadlineExceeded)
}

func TestMemoryThatOutlastsItsProcessIsInUse(t *testing.T) {
	n := newFakeNode(t, config.Protect)
	n.keepsMemory.Store(true)
	n.watchdog.releaseTimeout = 0
	n.book("greedy", 1000, "GPU-0")
	n.run("first", "greedy", client(0))
	n.run("dead", "greedy", client(5000), "GPU-0")
	n.run("dead outsider", "", client(700), "GPU-1")
	require.Empty(t, n.enforce())
	n.guardian.Guard("GPU-0", []proc.ID{n.names["dead"]})
	n.kill("dead")
	n.kill("dead outsider")
	n.enforce()
	n.enforce()
	used, _ := Total(n.watchdog.Report().Usage["GPU-0"], In(ShareID{Holder: n.holders[0].Key()}))
	assert.EqualValues(t, 5000, used)
	require.Len(t, n.outsiders, 1)
	assert.True(t, n.outsiders[0].Inherited)

	n.book("sound", 9000, "GPU-0")
	assert.NotContains(t, n.enforce(), "first", "no process of its container has the descriptors")
}

func TestASlowVictimCostsNoSiblingThatKeepsToTheBooking(t *testing.T) {
	m := measured(map[ShareID]size.MiB{{Holder: "a"}: 5000, {Holder: "sound"}: 5000}, process(1, "a", 4000), process(2, "a", 4000))
	m.processes[1].unkillable = true
	assert.Empty(t, m.victims(config.Strict, m.processes))
}

func TestANewShareWaitsForADeadClientsSlot(t *testing.T) {
	m := measured(map[ShareID]size.MiB{{Holder: "many"}: 1000, {Holder: "new"}: 1000})
	for pid := range 48 {
		p := process(pid+1, "many", 1)
		p.Use.Client = true
		m.processes = append(m.processes, p)
	}
	m.processes, m.exited = m.processes[1:], m.processes[:1]
	assert.Contains(t, m.obstacle(config.Protect, ShareID{Holder: "new"}, true), "48 MPS clients")
	m.exited = nil
	assert.Empty(t, m.obstacle(config.Protect, ShareID{Holder: "new"}, true))
}

func TestWhenAServerCountsAsWedged(t *testing.T) {
	twice := func(v canary.Verdict) []canary.Verdict { return []canary.Verdict{v, v} }
	for name, tc := range map[string]struct {
		verdicts                               []canary.Verdict
		multiUser, afterDeath, faulted, hasXid bool
		wedged, stalled                        bool
	}{
		"it fails twice":                  {verdicts: twice(canary.Failed), wedged: true},
		"it fails once":                   {verdicts: []canary.Verdict{canary.Failed, canary.Passed}},
		"the canary can't tell":           {verdicts: []canary.Verdict{canary.Unknown}},
		"it owns up to a fault meanwhile": {verdicts: []canary.Verdict{canary.Failed}, faulted: true},
		"another of its GPUs has failed":  {hasXid: true},
		"a kernel may be in the way":      {verdicts: twice(canary.Hung), stalled: true},
		"it hangs after a death":          {verdicts: twice(canary.Hung), afterDeath: true, wedged: true},
		"another uid may be waiting":      {verdicts: twice(canary.NotAdmitted), afterDeath: true, stalled: true},
		"it admits no uid after a death":  {verdicts: twice(canary.NotAdmitted), multiUser: true, afterDeath: true, wedged: true},
	} {
		t.Run(name, func(t *testing.T) {
			n := newFakeNode(t, config.Protect)
			n.run("server", "", client(0))
			n.state.Server, n.state.MultiUser, n.watchdog.probeGap = n.names["server"], tc.multiUser, 0
			if tc.hasXid {
				n.view.GPUs[1].Findings = []*problem.Problem{problem.GPUXid.New("Xid 48")}
			}
			pool, verdicts := &faultingPool{fakePool: fakePool{n}}, tc.verdicts
			n.watchdog.startCanary = func(context.Context, canary.Probe, func(*exec.Cmd) error) (next canary.Verdict) {
				next, verdicts, pool.faulted = verdicts[0], verdicts[1:], tc.faulted
				return next
			}
			n.start()
			n.awaitRounds("GPU-0")
			n.watchdog.watcherOf("GPU-0").probe(t.Context(), pool, tc.afterDeath)
			assert.Empty(t, verdicts)
			assert.Equal(t, tc.wedged, n.wedged.Load())
			assert.Equal(t, tc.stalled, n.stalled.Load())
		})
	}
}

func TestTheCanaryRunsNowAndThenAndTakesNoBookedRoom(t *testing.T) {
	n := newFakeNode(t, config.Protect)
	n.run("server", "", client(0))
	n.state.Server, n.watchdog.probeInterval, n.watchdog.probeGap = n.names["server"], time.Millisecond, time.Millisecond
	n.book("roomy", 10000-canary.Memory, "GPU-0")
	n.book("full", 10000-canary.Memory+1, "GPU-1")
	var runs [2]atomic.Int32
	n.watchdog.startCanary = func(_ context.Context, p canary.Probe, _ func(*exec.Cmd) error) canary.Verdict {
		assert.Equal(t, p.GPU.UUID == "GPU-0", p.WithContext)
		runs[p.GPU.UUID[4]-'0'].Add(1)
		return canary.Passed
	}
	n.start()
	n.await(func() bool { return runs[0].Load() > 1 && runs[1].Load() > 1 })

	m := measured(map[ShareID]size.MiB{{Holder: "new"}: 10000})
	m.probing = true
	assert.Contains(t, m.obstacle(config.Protect, ShareID{Holder: "new"}, true), "testing an MPS server")
}
