//go:build node

// Package soak runs many containers on a node whose daemons are killed and frozen, and checks for leaks.
package soak

import (
	"cmp"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

const (
	tenants = 4
	// heapSwingKiB is what a small Go heap varies by between collections.
	heapSwingKiB = 6 << 10
)

func setting(t *testing.T, name, fallback string) uint64 {
	t.Helper()
	value, err := strconv.ParseUint(cmp.Or(os.Getenv(name), fallback), 10, 63)
	require.NoError(t, err, name)
	return value
}

func TestSoak(t *testing.T) {
	harness.Run(t, harness.Options{GPUs: "mixed"}, func(t *testing.T, n *harness.Node) {
		containers, seed := int(setting(t, "SOAK_LIVES", "150")), setting(t, "SOAK_SEED", "1")
		s := newSoak(t, n, seed)

		s.run(containers*5/10, allFaults)
		// A daemon that keeps being killed can't be seen to leak. So these two live through the rest.
		n.Restart(harness.MPSD)
		n.Restart(harness.Plugin)
		s.run(containers*1/10, nonFatalFaults)
		warm := s.checkIdle()
		s.run(containers*4/10, nonFatalFaults)
		end := s.checkIdle()

		t.Logf("seed %d: %v", seed, s.counts)
		for _, daemon := range []harness.Daemon{harness.MPSD, harness.Plugin} {
			before, after := warm[daemon], end[daemon]
			t.Logf("%s went from %+v to %+v", daemon, before, after)
			require.Equal(t, before.PID, after.PID, "%s died", daemon)
			assert.LessOrEqual(t, after.Descriptors, before.Descriptors+2, "%s's descriptors", daemon)
			assert.LessOrEqual(t, after.HeapKiB, before.HeapKiB+heapSwingKiB, "%s's memory", daemon)
			soaked, fresh := goroutines(n, daemon), goroutines(n, daemon)
			t.Logf("%s had %d goroutines; a new one has %d", daemon, soaked, fresh)
			assert.LessOrEqual(t, soaked, fresh+4, "%s's goroutines", daemon)
		}
		assert.Positive(t, s.counts["granted"])
		if containers >= 1000 { // A short run may never fill the node.
			assert.Positive(t, s.counts["refused: no-capacity"])
		}
	})
}

// soak is one run's state.
type soak struct {
	t      *testing.T
	n      *harness.Node
	random *rand.Rand

	mu     sync.Mutex
	counts map[string]int
	// freeMiB is each GPU's usable memory, less the shares of the containers that are running, by the test's own count.
	freeMiB map[string]int
}

func newSoak(t *testing.T, n *harness.Node, seed uint64) *soak {
	s := &soak{t: t, n: n, random: rand.New(rand.NewPCG(seed, 0)), counts: map[string]int{}, freeMiB: map[string]int{}}
	for _, gpu := range n.Status().GPUs {
		s.freeMiB[gpu.UUID] = int(gpu.Usable)
	}
	return s
}

func (s *soak) count(what string, more int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts[what] += more
	return s.counts[what]
}

// run has the tenants start this many more containers, with a fault every few seconds.
func (s *soak) run(containers int, faults []fault) {
	goal := s.count("containers", 0) + containers
	var working sync.WaitGroup
	for range tenants {
		random := rand.New(rand.NewPCG(s.random.Uint64(), 0))
		working.Go(func() {
			for s.count("containers", 0) < goal && !s.t.Failed() {
				s.runWorkload(random)
			}
		})
	}
	done := make(chan struct{})
	go func() {
		working.Wait()
		close(done)
	}()
	for {
		select {
		case <-done:
			return
		case <-time.After(time.Duration(1000+s.random.IntN(4000)) * time.Millisecond):
			chosen := faults[s.random.IntN(len(faults))]
			s.count(chosen.name, 1)
			chosen.do(s.n, time.Duration(s.random.IntN(2500))*time.Millisecond)
		}
	}
}

// checkIdle checks that nothing is left of the pods, and measures the daemons.
func (s *soak) checkIdle() map[harness.Daemon]resources {
	s.removePods(nil) // Those whose start containerd finished without answering.
	s.n.AwaitHolders()
	s.n.Eventually(func(c *assert.CollectT) {
		for _, pattern := range []string{"/run/mpshare/ledger/*", "/run/cdi/mpshare-share-*"} {
			left, _ := filepath.Glob(pattern)
			assert.Empty(c, left)
		}
		assert.Equal(c, map[string]int{"nvidia-cuda-mps": 2}, remainingProcesses(), "one daemon and its server")
	})
	s.n.AwaitReady()
	s.n.RunPod(harness.Pod{Annotations: harness.Ask("fraction=1", "gpus=all")}).RunEventually(harness.Container{}).Pod.Remove()
	return map[harness.Daemon]resources{
		harness.MPSD:   resourcesOf(s.t, s.n.PID(harness.MPSD)),
		harness.Plugin: resourcesOf(s.t, s.n.PID(harness.Plugin)),
	}
}
