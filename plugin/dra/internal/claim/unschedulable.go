package claim

import (
	"cmp"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
)

var errNoGPUs = refusal.New(refusal.NoSuchGPU, "no node has published a GPU yet; the pod starts when one does")

// PlaceAlone returns what a pod would get on a node that holds nothing else.
func PlaceAlone(pod request.Pod, n inventory.Node, cfg config.Config) ([]booking.Share, error) {
	return placement.Place(n.Emptied(), cfg, placement.Ask{Pod: pod})
}

// Unschedulable says why no node could hold a pod even if it were empty, or is nil if one could.
// It takes the words of a node that only the namespace's limits rule out, or else of the first.
func Unschedulable(ask placement.Ask, nodes []inventory.Node, cfg config.Config) *refusal.Error {
	if refused := placement.CheckNamespace(ask, cfg); refused != nil {
		return refused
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
	return cmp.Or(Unschedulable(placement.Ask{Pod: request.Pod{Requests: []request.Request{r}}}, nodes, cfg), errNoGPUs)
}
