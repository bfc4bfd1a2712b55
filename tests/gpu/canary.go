package main

import (
	"fmt"
	"strconv"

	"mpshare.dev/mpshare/internal/size"
)

// These are package canary's, which only mpsd can import.
const (
	canaryName                = "mpsd-canary"
	envCanaryContext          = "MPSHARE_CANARY_CONTEXT"
	canaryMemory     size.MiB = 192
)

var canaryChecks = []probe{
	{name: "canary-connects", claim: "The canary passes a sound server without a context, and takes no memory.", run: canaryConnects},
	{name: "canary-context", claim: "The canary passes a sound server with a context, which takes at most 192Mi.", run: canaryContext},
}

// canaryLaunch has the variables that mpsd gives the canary.
func (t *trial) canaryLaunch() launch {
	ceiling := "10"
	if t.bare.SMs < 20 {
		ceiling = "100"
	}
	return t.book(t.shareSize()).with(envLimit, "").with(envPriority, "").with(envCeiling, ceiling)
}

// runCanaries runs mpsd's canary over and over while NVML is sampled, as each lives for only a moment.
func (t *trial) runCanaries(l launch, withContext bool) (runs int, peak size.MiB) {
	l = l.with(envCanaryContext, strconv.FormatBool(withContext))
	// The flag keeps an mpsd that doesn't know the name from starting as the node's daemon.
	l.program = []string{t.program("mpsd"), canaryName, "-no-such-flag"}
	if t.err != nil {
		return 0, 0
	}
	var samples nvmlSamples
	sampled := make(chan error, 1)
	go func() {
		var err error
		samples, err = t.sampleNVML()
		sampled <- err
	}()
	for ; t.err == nil && (runs == 0 || len(sampled) == 0); runs++ {
		if out, err := t.prepare(t.ctx, l).CombinedOutput(); err != nil {
			t.ok(fmt.Errorf("the canary: %w (3 is no verdict, 4 a hang as it connects, and 5 a failure) %s", err, out))
		}
	}
	t.ok(<-sampled)
	return runs, samples.Peak
}

func canaryConnects(t *trial) (bool, string) {
	runs, peak := t.runCanaries(t.canaryLaunch(), false)
	return peak == 0, fmt.Sprintf("%d passed, and NVML gave them at most %s", runs, peak)
}

func canaryContext(t *trial) (bool, string) {
	l := t.canaryLaunch()
	runs, peak := t.runCanaries(l, true)
	like := t.connect(l) // In case the samples missed the canary at its largest.
	like.must("alloc", int64(gpuPage))
	own, _ := find(t.nvml().MPS, like.pid)
	if max(peak, own.Used) <= 0 {
		t.skip("NVML has no figure for a client")
	}
	return max(peak, own.Used) <= canaryMemory,
		fmt.Sprintf("%d passed, and NVML gave them at most %s; a like context of %d SMs has %s", runs, peak, like.context.SMs, own.Used)
}
