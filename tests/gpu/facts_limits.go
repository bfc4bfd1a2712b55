package main

import (
	"fmt"
	"strconv"

	"mpshare.dev/mpshare/internal/size"
)

// limitFacts are how the driver applies a memory limit, and what a context takes of it.
var limitFacts = facts(
	probe{name: "context-counts", claim: "The context counts against the limit, and is smaller under a ceiling.", run: contextCounts},
	probe{name: "context-size", claim: "A context is within 10% or 16Mi of an H200's with as many SMs.", run: contextSize},
	probe{name: "total-is-card", claim: "A client's total is the whole card, and what is free is its limit's remainder.", run: totalIsCard},
	probe{name: "limit-per-process", claim: "Each process has the whole limit to itself.", run: limitPerProcess},
	probe{name: "uuid-key", claim: "A limit that is keyed by UUID works from driver 580, and does nothing before.", run: uuidKey},
	probe{name: "unseen-device-key", claim: "An entry for a device that the client can't see lifts every limit.", run: liftedBy("1")},
	probe{name: "unknown-uuid-key", claim: "An entry for a UUID that no GPU has lifts every limit.", run: liftedBy(unknownUUID)},
	probe{name: "own-device-numbers", claim: "A client can see one of the server's GPUs, and its limit calls it 0.", run: ownDeviceNumbers},
	probe{name: "no-device-variable", claim: "A client without CUDA_VISIBLE_DEVICES has its limit.", run: noDeviceVariable},
)

const unknownUUID = "GPU-00000000-0000-0000-0000-000000000000"

// measureContext returns how much of its limit a new client can't allocate under a ceiling, and the SMs that it has.
func (t *trial) measureContext(percent int) (taken size.MiB, sms int) {
	leastPercent := (100*smPair + t.bare.SMs - 1) / t.bare.SMs
	c := t.connect(t.book(t.shareSize()).with(envCeiling, strconv.Itoa(max(percent, leastPercent))))
	return t.shareSize() - c.must("fill", int64(t.shareSize())).Filled, c.context.SMs
}

func contextCounts(t *trial) (bool, string) {
	whole, _ := t.measureContext(100)
	capped, _ := t.measureContext(10)
	return capped > gpuPage && capped < whole, fmt.Sprintf("it takes %s with no ceiling, and %s at 10%%", whole, capped)
}

func contextSize(t *trial) (bool, string) {
	held, saw := true, ""
	for _, percent := range []int{2, 10, 50, 100} {
		got, sms := t.measureContext(percent)
		want := max(58, size.MiB(28+3.68*float64(sms))) // An H200's takes 58Mi at 2 SMs, 72Mi at 12 and 514Mi at 132.
		held = held && max(got-want, want-got) <= max(16, want/10)
		saw += fmt.Sprintf("%s at %d SMs, against %s; ", got, sms, want)
	}
	return held, saw + "the simulator has the second figures"
}

func uuidKey(t *trial) (bool, string) {
	limit := fmt.Sprintf("%s=%dM", t.found.UUID, int64(t.shareSize()))
	binds, saw := t.connect(t.book(t.shareSize()).with(envLimit, limit)).limitBinds(t.shareSize())
	return binds == (t.found.Driver.Branch() >= 580), saw
}

// liftedBy returns an experiment that adds an entry with this key to the limit of a client that sees one GPU.
func liftedBy(key string) func(*trial) (bool, string) {
	return func(t *trial) (bool, string) {
		s := t.book(t.shareSize())
		limit := fmt.Sprintf("%s,%s=%dM", s.env[envLimit], key, int64(t.shareSize()))
		over := t.connect(s.with(envLimit, limit)).try("alloc", int64(t.shareSize()+64))
		return !over.failed(), fmt.Sprintf("%s under %s: %s", t.shareSize()+64, limit, over)
	}
}

func totalIsCard(t *trial) (bool, string) {
	seen := t.connect(t.book(t.shareSize()).launch).context
	return seen.Total == t.bare.Total && seen.Free <= t.shareSize(),
		fmt.Sprintf("with a limit of %s, %s free of %s; the card has %s", t.shareSize(), seen.Free, seen.Total, t.bare.Total)
}

func limitPerProcess(t *trial) (bool, string) {
	s, most := t.book(t.shareSize()), t.shareSize()*5/8
	t.connect(s.launch).must("alloc", int64(most))
	second := t.connect(s.launch).try("alloc", int64(most))
	return !second.failed(), fmt.Sprintf("a second %s under a limit of %s: %s", most, t.shareSize(), second)
}

func ownDeviceNumbers(t *trial) (bool, string) {
	pool := t.mpsd.pool.GPUs
	if len(pool) < 2 {
		t.skip("the server has one GPU")
	}
	last := pool[len(pool)-1]
	c := t.connect(t.book(t.shareSize(), "uuid="+last).launch)
	binds, saw := c.limitBinds(t.shareSize())
	return binds && c.uuid == trimUUIDPrefix(last), fmt.Sprintf("granted %s, the last of %d, and on %s; %s", last, len(pool), c.uuid, saw)
}

func noDeviceVariable(t *trial) (bool, string) {
	if t.mpsd.pool.GPUs[0] != t.found.UUID {
		t.skip("the tested GPU is not the server's first")
	}
	return t.connect(t.book(t.shareSize()).with(envDevices, "")).limitBinds(t.shareSize())
}
