//go:build node

// Package soak runs many containers on a node whose parts keep failing. All through, it checks that shares which keep to
// their bookings come to no harm, and that a node which says that it is ready is. At the end it checks for leaks.
package soak

import (
	"cmp"
	"context"
	"debug/buildinfo"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
)

const (
	tenants = 4
	// heapSwingKiB is what a small Go heap varies by between collections.
	heapSwingKiB = 6 << 10
)

// What the soak counts, beside faults and refusals.
const (
	livesLived              = "lives"
	overrunnersStopped      = "overrunners: stopped by mpsd"
	processesKept           = "witnesses: processes that ran to their end"
	steadySeconds           = "witnesses: seconds in which a steady one was watched"
	lossesExcused           = "witnesses: processes lost because the soak killed MPS (excused)"
	gotMemory               = "witnesses: got all memory in time"
	gotMemoryFromOverrunner = "witnesses: got all memory in time, after an overrunner held it"
	waitsExcused            = "witnesses: got all memory late, during an outage (excused)"
	longestWaitMillis       = "witnesses: longest wait outside an outage, in ms"
	probesPassed            = "probes: started"
	probesExcused           = "probes: met a fault less than 10 s old (excused)"
)

func TestSoak(t *testing.T) {
	lives, err := strconv.Atoi(cmp.Or(os.Getenv("SOAK_LIVES"), "150"))
	require.NoError(t, err, "SOAK_LIVES")
	for _, name := range strings.Fields(cmp.Or(os.Getenv("SOAK_SEED"), "1")) {
		seed, err := strconv.ParseUint(name, 10, 64)
		require.NoError(t, err, "SOAK_SEED")
		t.Run("seed-"+name, func(t *testing.T) {
			t.Parallel()
			harness.Run(t, harness.Options{GPUs: harness.Path("tests/soak/testdata/node.yaml")}, func(t *testing.T, n *harness.Node) {
				runSoak(t, n, seed, lives)
			})
		})
	}
}

func runSoak(t *testing.T, n *harness.Node, seed uint64, lives int) {
	mountStateDir(n)
	s := newSoak(t, n, seed)
	defer s.report(time.Now())

	s.run(lives*5/10, 1, allFaults)
	if release := os.Getenv("SOAK_RELEASE"); release != "" {
		s.swapReleases(release)
		s.onRelease = false
	}
	// A daemon that keeps being killed can't be seen to leak. So these two live through the rest.
	n.Restart(harness.Plugin)
	n.Restart(harness.MPSD) // Last, so that it can't report the old plugin as connected.
	n.AwaitReady()
	s.run(lives*1/10, 0, nonFatalFaults)
	warm := s.checkIdle()
	s.run(lives*4/10, 1, nonFatalFaults)
	checkLeaks(t, n, warm, s.checkIdle())

	assert.Positive(t, s.counts["granted"])
	if lives >= 1000 { // A short run may never fill the node.
		assert.Positive(t, s.counts["refused: no-capacity"])
	}
	for what, perRound := range map[string]int{
		processesKept: 10, steadySeconds: 30, gotMemory: 10, gotMemoryFromOverrunner: 1, overrunnersStopped: 1, probesPassed: probesPerCalm / 2,
	} {
		assert.GreaterOrEqual(t, s.counts[what], perRound*s.rounds, "a check hardly ran in %d rounds: %s", s.rounds, what)
	}
	assert.Less(t, s.counts[waitsExcused], s.counts[gotMemory]/4, "too many waits were excused")
}

func checkLeaks(t *testing.T, n *harness.Node, warm, end map[harness.Daemon]resources) {
	for _, daemon := range []harness.Daemon{harness.MPSD, harness.Plugin} {
		before, after := warm[daemon], end[daemon]
		t.Logf("%s went from %+v to %+v", daemon, before, after)
		require.Equal(t, before.PID, after.PID, "%s died", daemon)
		assert.LessOrEqual(t, after.Descriptors, before.Descriptors+2, "%s's descriptors", daemon)
		if !hasRaceDetector(t, after.PID) { // Its shadow memory grows with every page that was ever touched.
			assert.LessOrEqual(t, after.HeapKiB, before.HeapKiB+heapSwingKiB, "%s's memory", daemon)
		}
		soaked, fresh := goroutines(n, daemon), goroutines(n, daemon)
		t.Logf("%s had %d goroutines; a new one has %d", daemon, soaked, fresh)
		assert.LessOrEqual(t, soaked, fresh+4, "%s's goroutines", daemon)
	}
}

// soak is one run's state.
type soak struct {
	t       *testing.T
	n       *harness.Node
	random  *rand.Rand
	gpus    []api.GPUStatus
	outages outages
	parts   map[string]*sync.Mutex
	// rounds counts the rounds of faults that have run to their end.
	rounds int

	contextMiB    int
	stopWitnesses func()
	// onRelease is set while the last release's programs may be running.
	onRelease bool

	mu     sync.Mutex
	counts map[string]int
	// freeMiB is each GPU's usable memory, less the shares of the tenants' containers that are running, by the test's own count.
	freeMiB map[string]int
}

func newSoak(t *testing.T, n *harness.Node, seed uint64) *soak {
	s := &soak{
		t: t, n: n, random: rand.New(rand.NewPCG(seed, 0)), gpus: n.Status().GPUs,
		parts: map[string]*sync.Mutex{}, freeMiB: map[string]int{},
		counts: map[string]int{lossesExcused: 0, waitsExcused: 0, probesExcused: 0},
	}
	for _, gpu := range s.gpus {
		s.freeMiB[gpu.UUID] = int(gpu.Usable)
	}
	s.measureContext()
	return s
}

func (s *soak) count(what string, more int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts[what] += more
	return s.counts[what]
}

func (s *soak) report(began time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	took := time.Since(began)
	s.t.Logf("%s, %d rounds, %.1f faults a minute", took.Round(time.Second), s.rounds, float64(s.counts["faults"])/took.Minutes())
	for _, what := range slices.Sorted(maps.Keys(s.counts)) {
		s.t.Logf("%6d %s", s.counts[what], what)
	}
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)))
}

// run goes on until the tenants have had this many more lives, and there have been this many more rounds of faults.
func (s *soak) run(lives, rounds int, faults []fault) {
	lives, rounds = s.count(livesLived, 0)+lives, s.rounds+rounds
	s.startWitnesses()
	ctx, cancel := context.WithCancel(s.t.Context())
	var probing sync.WaitGroup
	var readySince atomic.Int64
	readySince.Store(int64(ongoing))
	probing.Go(func() { s.trackReadiness(ctx, &readySince) })
	probing.Go(func() { s.probe(ctx, &readySince) })
	stopTenants := s.startTenants()
	defer func() {
		stopTenants()
		cancel()
		probing.Wait()
		s.stopWitnesses()
		if s.t.Failed() {
			s.t.FailNow()
		}
	}()
	enough := func() bool { return s.t.Failed() || s.count(livesLived, 0) >= lives && s.rounds >= rounds }
	for !enough() {
		s.round(faults, enough)
	}
}

func (s *soak) startTenants() (stop func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	var working sync.WaitGroup
	for range tenants {
		random := s.fork()
		working.Go(func() {
			for ctx.Err() == nil && !s.t.Failed() {
				s.runWorkload(random)
			}
		})
	}
	return func() {
		cancel()
		working.Wait()
	}
}

// checkIdle checks that nothing is left of the pods, and measures the daemons.
func (s *soak) checkIdle() map[harness.Daemon]resources {
	s.removePods(nil) // Those whose start containerd finished without answering.
	s.n.AwaitHolders()
	s.n.Eventually(func(c *assert.CollectT) {
		for _, pattern := range []string{"/run/mpshare/ledger/*", backupDir + "/*", "/run/cdi/mpshare-share-*"} {
			left, _ := filepath.Glob(pattern)
			assert.Empty(c, left)
		}
		assert.Equal(c, idleProcesses, remainingProcesses())
	})
	s.n.AwaitReady()
	s.n.RunPod(harness.Pod{Annotations: harness.Ask("fraction=1", "gpus=all")}).RunEventually(harness.Container{}).Pod.Remove()
	return map[harness.Daemon]resources{
		harness.MPSD:   resourcesOf(s.t, s.n.PID(harness.MPSD)),
		harness.Plugin: resourcesOf(s.t, s.n.PID(harness.Plugin)),
	}
}

func hasRaceDetector(t *testing.T, pid int) bool {
	info, err := buildinfo.ReadFile(fmt.Sprintf("/proc/%d/exe", pid))
	require.NoError(t, err)
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
