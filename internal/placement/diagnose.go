package placement

import (
	"slices"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/refusal"
)

// diagnose finds why a pod can't be placed now, by asking what would have to change for it to fit.
// The questions come in the order of the reasons: those that waiting won't cure are first.
func (p *placer) diagnose(now scenario, result outcome) *refusal.Error {
	closedFor := p.reasonsClosed()
	isEmpty := len(closedFor) == 0 && !slices.ContainsFunc(p.gpus, func(g booking.GPU) bool {
		return g.Booked != booking.Load{} || g.Foreign > 0 || g.ExtraClients > 0
	})
	fitsEmpty := func(in scenario) outcome {
		if isEmpty && in.quota == now.quota {
			return result
		}
		_, result := p.solve(in, diagnosisSteps)
		return result
	}
	ideal := scenario{empty: true, reopened: closedFor, quota: noQuota}
	if fitsEmpty(ideal) == doesNotFit {
		return p.noSuchGPU(ideal)
	}
	ideal.quota = now.quota
	if now.quota != noQuota && fitsEmpty(ideal) == doesNotFit {
		return p.notAllowed(now)
	}
	if result == outOfSteps {
		return refusal.New(refusal.TooComplex, "%s, and placement ran out of steps before it found a fit or ruled one out; "+
			"leave more room, give some shares a uuid, or split the pod", p.describePod())
	}
	if refused := p.closedGPURefusal(now, closedFor); refused != nil {
		return refused
	}
	if now.quota != noQuota {
		if _, result := p.solve(scenario{quota: noQuota}, diagnosisSteps); result == fits {
			return p.notAllowed(now)
		}
	}
	return p.noCapacity(now)
}

// reasonsClosed lists why GPUs are closed, with the reason that waiting best cures first.
func (p *placer) reasonsClosed() []refusal.Reason {
	reasons := refusal.Reasons()
	slices.Reverse(reasons)
	return slices.DeleteFunc(reasons, func(reason refusal.Reason) bool {
		return !slices.ContainsFunc(p.gpus, func(g booking.GPU) bool { return g.Closed != nil && g.Closed.Reason == reason })
	})
}

// closedGPURefusal returns a closed GPU's refusal if the pod can never fit without closed GPUs, or would
// fit now with them. It opens no more of them than the pod needs.
func (p *placer) closedGPURefusal(now scenario, closedFor []refusal.Reason) *refusal.Error {
	if len(closedFor) == 0 {
		return nil
	}
	in := scenario{empty: true, quota: now.quota}
	if _, result := p.solve(in, diagnosisSteps); result != doesNotFit {
		in.empty = false
	}
	for i, reason := range closedFor {
		in.reopened = closedFor[:i+1]
		assigned, result := p.solve(in, diagnosisSteps/len(closedFor))
		if result != fits {
			continue
		}
		for i, gpus := range assigned {
			for _, gpu := range gpus {
				if closed := p.gpus[gpu].Closed; closed != nil && closed.Reason == reason {
					return refusal.New(reason, "%s; %s takes no new shares: %s", p.describe(p.requests[i]), p.gpuName(gpu), closed.Detail)
				}
			}
		}
	}
	return nil
}
