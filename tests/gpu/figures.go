package main

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"text/tabwriter"
	"time"
)

// figure is one load in one setup, with a sample from each round.
type figure struct {
	Load    string   `json:"load"`
	Setup   string   `json:"setup"`
	Samples []sample `json:"samples"`
}

// sample covers all of a load's clients.
type sample struct {
	Requests  int     `json:"requests"`
	PerSecond float64 `json:"perSecond"`
	P50       float64 `json:"p50Milliseconds"`
	P99       float64 `json:"p99Milliseconds"`
}

func summarise(replies ...reply) (s sample) {
	var all []time.Duration
	var longest time.Duration
	for _, r := range replies {
		var busy time.Duration
		for _, latency := range r.Latencies {
			busy += latency
		}
		all, longest = append(all, r.Latencies...), max(longest, busy, r.Elapsed)
	}
	milliseconds := func(percent int) float64 { return percentile(all, percent).Seconds() * 1000 }
	return sample{len(all), float64(len(all)) / longest.Seconds(), milliseconds(50), milliseconds(99)}
}

// percentile goes by the nearest rank.
func percentile[T cmp.Ordered](values []T, percent int) T {
	return slices.Sorted(slices.Values(values))[(len(values)*percent+99)/100-1]
}

func perSecond(s sample) float64 { return s.PerSecond }

func p99(s sample) float64 { return s.P99 }

func (f *figure) values(pick func(sample) float64) (all []float64) {
	for _, s := range f.Samples {
		all = append(all, pick(s))
	}
	return all
}

func (r *report) figure(load, setup string) *figure {
	if i := slices.IndexFunc(r.Figures, func(f *figure) bool { return f.Load == load && f.Setup == setup }); i >= 0 {
		return r.Figures[i]
	}
	return nil
}

// record adds a sample, and describes it.
func (r *report) record(load, setup string, s sample) string {
	f := r.figure(load, setup)
	if f == nil {
		f = &figure{Load: load, Setup: setup}
		r.Figures = append(r.Figures, f)
	}
	f.Samples = append(f.Samples, s)
	return fmt.Sprintf("%s, %.0f/s", load, s.PerSecond)
}

// column shows the median of the rounds, their range, and the median's ratio to the baseline's.
func (f *figure) column(base *figure, decimals int, pick func(sample) float64) string {
	own, ratio := f.values(pick), "-"
	if base != nil {
		ratio = fmt.Sprintf("%.2f", percentile(own, 50)/percentile(base.values(pick), 50))
	}
	return fmt.Sprintf("%.*f (%.*f to %.*f)\t%s",
		decimals, percentile(own, 50), decimals, slices.Min(own), decimals, slices.Max(own), ratio)
}

func (r *report) printFigures() {
	if len(r.Figures) == 0 {
		printLine("No figure was measured.")
		return
	}
	slices.SortStableFunc(r.Figures, func(a, b *figure) int { return cmp.Compare(a.Load, b.Load) })
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nLOAD\tSETUP\tREQUESTS/S\tRATIO\tP99 MS\tRATIO")
	for _, f := range r.Figures {
		base := r.figure(f.Load, baseline)
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", f.Load, f.Setup, f.column(base, 1, perSecond), f.column(base, 2, p99))
	}
	fmt.Fprintln(table, "\nEach is the median of the rounds, with their range. Ratios are to time-slicing.")
	_ = table.Flush()
}
