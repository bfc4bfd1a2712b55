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
	isBare := len(closedFor) == 0 && !slices.ContainsFunc(p.gpus, func(g booking.GPU) bool { return g.Booked != booking.Load{} || g.Foreign > 0 })
	fitsEmpty := func(in scenario) outcome {
		if isBare && in.allowance == now.allowance {
			return result
		}
		_, result := p.solve(in, diagnosisSteps)
		return result
	}
	ideal := scenario{empty: true, reopened: closedFor, allowance: noCap}
	if fitsEmpty(ideal) == doesNotFit {
		return p.noSuchGPU(ideal)
	}
	ideal.allowance = now.allowance
	if now.allowance != noCap && fitsEmpty(ideal) == doesNotFit {
		return p.notAllowed(now)
	}
	if result == outOfSteps {
		return refusal.New(refusal.TooComplex, "%s, and placement ran out of steps before it found a fit or ruled one out; "+
			"leave more room, give some shares a uuid, or split the pod", p.podAsks())
	}
	if refused := p.blameClosed(now, closedFor); refused != nil {
		return refused
	}
	if now.allowance != noCap {
		if _, result := p.solve(scenario{allowance: noCap}, diagnosisSteps); result == fits {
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

// blameClosed returns a closed GPU's refusal if the pod can never fit without closed GPUs, or would
// fit now with them. It opens no more of them than the pod needs.
func (p *placer) blameClosed(now scenario, closedFor []refusal.Reason) *refusal.Error {
	if len(closedFor) == 0 {
		return nil
	}
	in := scenario{empty: true, allowance: now.allowance}
	if _, result := p.solve(in, diagnosisSteps); result != doesNotFit {
		in.empty = false
	}
	for i, reason := range closedFor {
		in.reopened = closedFor[:i+1]
		picks, result := p.solve(in, diagnosisSteps/len(closedFor))
		if result != fits {
			continue
		}
		for w, gpus := range picks {
			for _, gpu := range gpus {
				if closed := p.gpus[gpu].Closed; closed != nil && closed.Reason == reason {
					return refusal.New(reason, "%s; %s takes no new shares: %s", p.asks(&p.wants[w]), p.name(gpu), closed.Detail)
				}
			}
		}
	}
	return nil
}
