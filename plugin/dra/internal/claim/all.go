package claim

import (
	"cmp"
	"maps"
	"slices"

	resourcev1 "k8s.io/api/resource/v1"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
)

// slot is one GPU that "all" takes on one kind of node: the value of its slot or uuid attribute, and what it takes there.
type slot struct {
	key  string
	load booking.Load
}

// choicesForAll returns the choices for each GPU of "gpus: all". DRA's own allocationMode All would leave out a GPU
// that is full, so the i-th request names the i-th GPU of each kind of node. A node that has fewer meets
// the spare requests with nothing of its first GPU.
func choicesForAll(r request.Request, nodes []inventory.Node, cfg config.Config) ([][]choice, error) {
	key := inventory.AttrSlot
	if len(r.UUIDs) > 0 {
		key = inventory.AttrUUID
	}
	kinds := slotsByNode(r, nodes, cfg)
	if len(kinds) == 0 {
		return nil, noNodeFor(r, nodes, cfg)
	}
	gpus := make([][]choice, len(slices.MaxFunc(kinds, func(a, b []slot) int { return len(a) - len(b) })))
	for i := range gpus {
		keys := map[booking.Load][]string{}
		for _, kind := range kinds {
			s := slot{key: kind[0].key}
			if i < len(kind) {
				s = kind[i]
			}
			keys[s.load] = append(keys[s.load], s.key)
		}
		// Past the limit, the largest GPUs are left out, and with them their nodes.
		loads := slices.SortedFunc(maps.Keys(keys), func(a, b booking.Load) int {
			return cmp.Or(cmp.Compare(a.Memory, b.Memory), cmp.Compare(b.Compute, a.Compute))
		})
		for _, load := range loads[:min(len(loads), resourcev1.FirstAvailableDeviceRequestMaxSize)] {
			gpus[i] = append(gpus[i], choice{load, oneOf(key, keys[load])})
		}
	}
	return gpus, nil
}

// slotsByNode asks placement what "all" comes to on each node.
func slotsByNode(r request.Request, nodes []inventory.Node, cfg config.Config) (kinds [][]slot) {
	for _, n := range nodes {
		shares, err := PlaceAlone(request.Pod{Requests: []request.Request{r}}, n, cfg)
		if err != nil || len(shares[0].Slices) > MaxGPUs {
			continue
		}
		layout := n.Layout()
		var kind []slot
		for _, slice := range shares[0].Slices {
			i := slices.IndexFunc(n.GPUs, func(g booking.GPU) bool { return g.UUID == slice.UUID })
			s := slot{slice.UUID, loadOn(r, n.GPUs[i].Usable)}
			if len(r.UUIDs) == 0 {
				s.key = inventory.Slot(layout, n.GPUs[i].Index)
			}
			kind = append(kind, s)
		}
		kinds = append(kinds, kind)
	}
	return kinds
}
