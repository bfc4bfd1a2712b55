package claim

import (
	"cmp"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/dra/inventory"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
)

var errNoGPUs = refusal.New(refusal.NoSuchGPU, "no node has published a GPU yet; the pod starts when one does")

// PlaceAlone returns what a pod would get on a node that holds nothing else.
func PlaceAlone(pod request.Pod, n inventory.Node, cfg config.Config) ([]booking.Share, error) {
	return placement.Place(n.Emptied(), cfg, placement.Ask{Pod: pod})
}

// Hopeless says why no node could hold a pod even if it were empty, or is nil if one could.
// It takes the words of a node that only the namespace's limits rule out, or else of the first.
func Hopeless(ask placement.Ask, nodes []inventory.Node, cfg config.Config) *refusal.Error {
	if _, listed := cfg.Namespaces[ask.Namespace]; ask.Capped && cfg.Namespaces != nil && !listed {
		return refusal.New(refusal.NotAllowed, "namespace %q may not ask for a share; add it to namespaces in mpshare's config", ask.Namespace)
	}
	var why *refusal.Error
	for _, n := range nodes {
		_, err := placement.Place(n.Emptied(), cfg, ask)
		if err == nil {
			return nil
		}
		if refused := refusal.From(err); why == nil || refused.Reason == refusal.NotAllowed && why.Reason != refusal.NotAllowed {
			why = refusal.New(refused.Reason, "no node could hold it; on %s, %s", n.Name, refused.Detail)
		}
	}
	return cmp.Or(why, errNoGPUs)
}

func noNodeFor(r request.Request, nodes []inventory.Node, cfg config.Config) error {
	return cmp.Or(Hopeless(placement.Ask{Pod: request.Pod{Requests: []request.Request{r}}}, nodes, cfg), errNoGPUs)
}
