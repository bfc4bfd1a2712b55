//go:build node

package soak

import (
	"slices"
	"sync"
	"time"
)

const (
	// A round of faults takes about a minute, so there are about 20 a minute.
	faultsPerRound = 19
	lastingFor     = readyFor + 2*time.Second
	// longestCalm is time enough for a node to recover, and to say for readyFor that it is ready.
	longestCalm = 3 * readyFor
)

// round injects faults in quick succession, then one that lasts. It then leaves the node alone until
// it has been ready for long enough to be probed, which it never would be with the faults evenly spread.
// It ends early once enough returns true.
func (s *soak) round(faults []fault, enough func() bool) {
	var running sync.WaitGroup
	defer running.Wait()
	var deck []fault
	for range faultsPerRound {
		if enough() {
			return
		}
		if len(deck) == 0 { // Each kind has its turn, even in a short soak.
			deck = slices.Clone(faults)
			s.random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		next, duration := deck[0], between(s.random, 0, 2500*time.Millisecond)
		deck = deck[1:]
		due := time.After(between(s.random, 500*time.Millisecond, 2500*time.Millisecond))
		release := s.reserve(next.parts)
		running.Go(func() {
			defer release()
			s.inject(next, duration)
		})
		<-due
	}
	running.Wait()
	if enough() {
		return
	}
	s.inject(lastingFaults[s.rounds%len(lastingFaults)], lastingFor)
	s.rounds++
	probed, end := s.count(probesPassed, 0)+probesPerCalm, uptime()+longestCalm
	for s.count(probesPassed, 0) < probed && uptime() < end && !s.t.Failed() {
		time.Sleep(retryDelay)
	}
}

func (s *soak) inject(f fault, duration time.Duration) {
	s.count("faults", 1)
	s.count("fault: "+f.name, 1)
	defer s.outages.begin(f.name, f.effects...)()
	f.do(s, duration)
}

// reserve waits until no other fault has any of these parts. Only the test's own goroutine calls it.
func (s *soak) reserve(parts []string) (release func()) {
	var locks []*sync.Mutex
	for _, part := range parts {
		if s.parts[part] == nil {
			s.parts[part] = new(sync.Mutex)
		}
		s.parts[part].Lock()
		locks = append(locks, s.parts[part])
	}
	return func() {
		for _, lock := range locks {
			lock.Unlock()
		}
	}
}
