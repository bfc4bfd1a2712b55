package main

import "time"

// longestPause is far below a time slice, and far above the timer's step. A block that paused longer may have been switched out.
const longestPause = 100 * time.Microsecond

// span is one block's run, by the GPU's own clock.
type span struct {
	SM    int           `json:"sm"`
	Start time.Duration `json:"start"`
	End   time.Duration `json:"end"`
	Pause time.Duration `json:"pause"`
}

// countSMs returns the most SMs that were at work at one time, and how many ever were.
// A ceiling bounds the first: MPS is free to move a client between SMs.
func countSMs(spans []span) (atOnce, inAll int) {
	ever := map[int]bool{}
	for _, s := range spans {
		ever[s.SM] = true
		// At a block's middle, the timer's coarse steps don't blur who is running.
		middle, working := s.Start+(s.End-s.Start)/2, map[int]bool{}
		for _, other := range spans {
			if other.Start <= middle && middle < other.End {
				working[other.SM] = true
			}
		}
		atOnce = max(atOnce, len(working))
	}
	return atOnce, len(ever)
}

// overlap returns how long two clients were both certainly running. Each has one block at a time.
// Time-sliced kernels also start before each other's end, but they pause.
func overlap(a, b []span) (total time.Duration) {
	for _, x := range a {
		for _, y := range b {
			if both := min(x.End, y.End) - max(x.Start, y.Start); max(x.Pause, y.Pause) < longestPause && both > 2*longestPause {
				total += both
			}
		}
	}
	return total
}

// measureSMs floods the GPU with blocks of a millisecond, and counts the SMs that they ran on.
func (c *client) measureSMs() (atOnce, inAll int) {
	return countSMs(c.must("spin", 1, 2048, 1024, 1000).Spans)
}

// overlapRunTime is how long each client runs in measureOverlap.
const overlapRunTime = 500 * time.Millisecond

// measureOverlap runs small kernels in two clients at once, and returns how long they overlapped.
func measureOverlap(a, b *client) time.Duration {
	replies := together([]*client{a, b}, "spin", overlapRunTime.Milliseconds(), 1, 32, 1000)
	return overlap(replies[0].Spans, replies[1].Spans).Round(time.Millisecond)
}
