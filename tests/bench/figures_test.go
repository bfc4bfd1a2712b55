//go:build bench

// Package bench measures what mpshare costs a node. It asserts no figure: its tests fail only
// if what they measure doesn't work. "make bench" prints each figure, and any target beside it.
package bench

import (
	"fmt"
	"slices"
	"time"
)

// operation is one side of a comparison. It runs once, and returns how long the part that counts took.
type operation func() time.Duration

func timed(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}

func quantile[T time.Duration | float64](samples []T, q float64) T {
	return slices.Sorted(slices.Values(samples))[int(q*float64(len(samples)-1))]
}

func figure(name, format string, args ...any) {
	fmt.Printf("  figure: %-42s %s\n", name, fmt.Sprintf(format, args...))
}

// target says whether a figure is within its limit.
func target(figure, limit float64, unit string) string {
	if figure > limit {
		return fmt.Sprintf("[target %v%s: MISSED]", limit, unit)
	}
	return fmt.Sprintf("[target %v%s: met]", limit, unit)
}

func milliseconds(samples []time.Duration, q float64) float64 {
	return quantile(samples, q).Seconds() * 1000
}

// comparison has each side's samples, and the ratio of their medians in each round.
type comparison struct {
	ours, baseline []time.Duration
	ratios         []float64
}

// compare takes turns between the two, and changes who goes first, so that the machine's noise hits both alike.
func compare(rounds, turns int, ours, baseline operation) (c comparison) {
	for range rounds {
		var a, b []time.Duration
		for turn := range turns {
			if turn%2 == 0 {
				a, b = append(a, ours()), append(b, baseline())
			} else {
				b, a = append(b, baseline()), append(a, ours())
			}
		}
		c.ours, c.baseline = append(c.ours, a...), append(c.baseline, b...)
		c.ratios = append(c.ratios, milliseconds(a, .5)/milliseconds(b, .5))
	}
	return c
}

func (c comparison) ratio() float64 { return quantile(c.ratios, .5) }

func (c comparison) String() string {
	return fmt.Sprintf("%.2f× (rounds %.2f to %.2f): median %.1f ms against %.1f, p99 %.1f ms against %.1f",
		c.ratio(), slices.Min(c.ratios), slices.Max(c.ratios),
		milliseconds(c.ours, .5), milliseconds(c.baseline, .5), milliseconds(c.ours, .99), milliseconds(c.baseline, .99))
}
