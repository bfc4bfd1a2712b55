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
	key string
	need
}

// choicesForAll returns the choices for each GPU of "gpus: all". DRA's own allocationMode All would leave out a GPU
// that is full, so the i-th request names the i-th GPU of each kind of node. A node that has fewer meets
// the spare requests with nothing of its first GPU.
func choicesForAll(r request.Request, nodes []inventory.Node, cfg config.Config) ([][]choice, error) {
	key := inventory.AttrSlot
	if len(r.UUIDs) > 0 {
		key = inventory.AttrUUID
	}
	kinds := slotsByKind(r, nodes, cfg)
	if len(kinds) == 0 {
		return nil, noNodeFor(r, nodes, cfg)
	}
	gpus := make([][]choice, len(slices.MaxFunc(kinds, func(a, b []slot) int { return len(a) - len(b) })))
	for i := range gpus {
		var keys, spareKeys []string
		needs := map[need]bool{}
		for _, kind := range kinds {
			if i < len(kind) {
				keys, needs[kind[i].need] = append(keys, kind[i].key), true
			} else {
				spareKeys = append(spareKeys, kind[0].key)
			}
		}
		if len(spareKeys) > 0 {
			gpus[i] = []choice{{selector: oneOf(key, spareKeys)}}
		}
		for _, n := range slices.SortedFunc(maps.Keys(needs), func(a, b need) int { return cmp.Compare(a.usable, b.usable) }) {
			gpus[i] = append(gpus[i], choice{n, oneOf(key, keys)})
		}
		// Past the limit, the largest GPUs are left out, and with them their nodes.
		gpus[i] = gpus[i][:min(len(gpus[i]), resourcev1.FirstAvailableDeviceRequestMaxSize)]
	}
	return gpus, nil
}

// slotsByKind asks placement what "all" comes to on each kind of node. With UUIDs, each node is a kind of its own.
func slotsByKind(r request.Request, nodes []inventory.Node, cfg config.Config) (kinds [][]slot) {
	seen := map[string]bool{}
	for _, n := range nodes {
		layout := n.Layout()
		if seen[layout] && len(r.UUIDs) == 0 {
			continue
		}
		seen[layout] = true
		shares, err := PlaceAlone(request.Pod{Requests: []request.Request{r}}, n, cfg)
		if err != nil || len(shares[0].Slices) > MaxGPUs {
			continue
		}
		var kind []slot
		for _, slice := range shares[0].Slices {
			i := slices.IndexFunc(n.GPUs, func(g booking.GPU) bool { return g.UUID == slice.UUID })
			s := slot{slice.UUID, needOn(r, n.GPUs[i].Usable)}
			if len(r.UUIDs) == 0 {
				s.key = inventory.Slot(layout, n.GPUs[i].Index)
			}
			kind = append(kind, s)
		}
		kinds = append(kinds, kind)
	}
	return kinds
}
