package placement

import (
	"fmt"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
)

// leastContext is a context with two SMs, which is the fewest that a client can have.
const leastContext size.MiB = contextBase + 2*contextPerSM

// CheckRequests refuses a pod with a share that no node with this config would grant, whatever its GPUs.
func CheckRequests(ask Ask, cfg config.Config) error {
	for _, r := range ask.Pod.Requests {
		if refused := ask.checkRequest(r, cfg); refused != nil {
			return refused
		}
	}
	return nil
}

func (a Ask) checkRequest(r request.Request, cfg config.Config) *refusal.Error {
	switch {
	case r.OwnServer && !cfg.AllowIsolation:
		return refusal.New(refusal.NotAllowed, "%s asks for an MPS server of its own, and mpshare's config has allowIsolation: false; "+
			"drop %s, or allow it there", a.owner(r), request.Annotation(r.Name, request.KeyIsolation))
	case !r.Part.IsSet() && r.Memory < LeastMemory(r, cfg):
		return refusal.New(refusal.InvalidRequest, "%s asks for %s, which is %s", a.owner(r), r.Memory, whyTooSmall(r, cfg))
	}
	return nil
}

// LeastMemory is the least that a request may take of a GPU.
func LeastMemory(r request.Request, cfg config.Config) size.MiB {
	if r.OwnServer {
		return max(cfg.MinMemory, booking.ServerMemory+leastContext)
	}
	return max(cfg.MinMemory, 1)
}

func whyTooSmall(r request.Request, cfg config.Config) string {
	why, least := "under minMemory", LeastMemory(r, cfg)
	if r.OwnServer && least > cfg.MinMemory {
		why = fmt.Sprintf("too little for an MPS server of its own (%s) and a CUDA context (%s)", booking.ServerMemory, leastContext)
	}
	return fmt.Sprintf("%s; ask for at least %s", why, least)
}
