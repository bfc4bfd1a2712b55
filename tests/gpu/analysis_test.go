package main

import (
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const ms = time.Millisecond

func TestCountSMsTellsMovingFromSpreading(t *testing.T) {
	atOnce, inAll := countSMs([]span{
		{SM: 0, End: ms}, {SM: 0, End: ms}, {SM: 1, End: ms},
		{SM: 2, Start: ms, End: 2 * ms}, {SM: 3, Start: ms, End: 2 * ms},
	})
	require.Equal(t, []int{2, 4}, []int{atOnce, inAll})
}

func TestOverlap(t *testing.T) {
	for _, tc := range []struct {
		name string
		a, b span
		want time.Duration
	}{
		{"side by side", span{End: 3 * ms}, span{Start: ms, End: 4 * ms}, 2 * ms},
		{"one after the other", span{End: ms}, span{Start: ms, End: 2 * ms}, 0},
		{"one ran while the other was switched out", span{End: 3 * ms, Pause: 2 * ms}, span{Start: ms, End: 2 * ms}, 0},
		{"they touch within the timer's blur", span{End: ms}, span{Start: ms - longestPause, End: 2 * ms}, 0},
	} {
		t.Run(tc.name, func(t *testing.T) {
			require.Equal(t, tc.want, overlap([]span{tc.a}, []span{tc.b}))
			require.Equal(t, tc.want, overlap([]span{tc.b}, []span{tc.a}))
		})
	}
}

func TestSummarisePoolsClients(t *testing.T) {
	var quick reply
	for range 98 {
		quick.Latencies = append(quick.Latencies, 10*ms)
	}
	slow := reply{Latencies: []time.Duration{600 * ms, 400 * ms}}
	require.Equal(t, sample{Requests: 100, PerSecond: 100, P50: 10, P99: 400}, summarise(quick, slow))
}

func TestColumnComparesMedians(t *testing.T) {
	own := &figure{Samples: []sample{{PerSecond: 90}, {PerSecond: 30}, {PerSecond: 60}}}
	base := &figure{Samples: []sample{{PerSecond: 20}}}
	pick := func(s sample) float64 { return s.PerSecond }
	require.Equal(t, "60 (30 to 90)\t3.00", own.column(base, 0, pick))
	require.Equal(t, "60 (30 to 90)\t-", own.column(nil, 0, pick))
}

func TestATrialWithAnErrorGetsNoCredit(t *testing.T) {
	require.Equal(t, failed, judge(false, true, errors.New("it hung")))
	require.Equal(t, skipped, judge(false, true, notRun("no kernels")))
	require.Equal(t, untested, judge(true, true, errors.New("it hung")))
	require.Equal(t, untested, judge(true, false, notRun("no kernels")))
}

func TestNoSecondServerWhereTheModeWouldHaveToChange(t *testing.T) {
	exclusive := 3
	tr := trial{machine: &machine{options: options{leaveMode: true}, found: nvmlView{Mode: &exclusive}}}
	tr.needSecondServer()
	require.Equal(t, skipped, judge(false, true, tr.err))
}

func TestTargetsAreMetOnlyWhenAllIsMeasured(t *testing.T) {
	for _, tc := range []struct {
		name       string
		p99, steps float64
		want       verdict
	}{
		{"both are within their bounds", 2.01, 12.8, met},
		{"the server is too slow", 2.21, 13, missed},
		{"the job is too slow", 1.7, 6.8, missed},
		{"the job was not measured", 2.01, 0, untested},
		{"a miss needs no other figure", 2.21, 0, missed},
	} {
		t.Run(tc.name, func(t *testing.T) {
			var r report
			r.record(loadServerAlone, setupCappedJob, sample{P99: 1.3})
			r.record(loadJobAlone, setupShares, sample{PerSecond: 21})
			r.record(loadBesideJob, setupCappedJob, sample{P99: tc.p99})
			if tc.steps > 0 {
				r.record(loadJobBeside, setupCappedJob, sample{PerSecond: tc.steps})
			}
			r.addTarget(targets[1])
			require.Equal(t, tc.want, r.Targets[0].Verdict)
		})
	}
}

func TestCanaryConstantsAreMpsds(t *testing.T) {
	source, err := os.ReadFile("../../mpsd/internal/canary/canary.go")
	require.NoError(t, err)
	require.Contains(t, string(source), fmt.Sprintf("Name = %q", canaryName))
	require.Contains(t, string(source), fmt.Sprintf("envContext = %q", envCanaryContext))
	require.Contains(t, string(source), fmt.Sprintf("Memory size.MiB = %d\n", int64(canaryMemory)))
}
