package claim

import (
	"maps"
	"slices"

	resourcev1 "k8s.io/api/resource/v1"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
)

// slot is one GPU that "all" takes on one kind of node: the value of its slot or uuid attribute, and the memory.
type slot struct {
	key    string
	memory size.MiB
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
		keys := map[size.MiB][]string{}
		for _, kind := range kinds {
			s := slot{key: kind[0].key}
			if i < len(kind) {
				s = kind[i]
			}
			keys[s.memory] = append(keys[s.memory], s.key)
		}
		// Past the limit, the largest GPUs are left out, and with them their nodes.
		for _, memory := range slices.Sorted(maps.Keys(keys))[:min(len(keys), resourcev1.FirstAvailableDeviceRequestMaxSize)] {
			c := choice{selector: oneOf(key, keys[memory])}
			if memory > 0 {
				c.load = booking.Load{Memory: memory, Compute: r.Compute, Shares: 1}
			}
			gpus[i] = append(gpus[i], c)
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
			s := slot{slice.UUID, slice.Memory}
			if len(r.UUIDs) == 0 {
				i := slices.IndexFunc(n.GPUs, func(g booking.GPU) bool { return g.UUID == slice.UUID })
				s.key = inventory.Slot(layout, n.GPUs[i].Index)
			}
			kind = append(kind, s)
		}
		kinds = append(kinds, kind)
	}
	return kinds
}
