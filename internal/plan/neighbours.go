package plan

import (
	"fmt"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/spelling"
)

// neighbour is a share in a pool's MPS server.
type neighbour struct {
	booking.Share
	// holder names its pod, or whatever else holds it.
	holder string
	// workload is nil for a share that the node already has.
	workload *workload
}

func (n neighbour) String() string {
	if n.Name == "" {
		return n.holder
	}
	return fmt.Sprintf("container %s of %s", spelling.Quote(n.Name), n.holder)
}

// hasCeiling doesn't count one that only a lack of memory has set.
func (n neighbour) hasCeiling() bool {
	return n.Compute > 0 || max(n.Ceiling, n.CeilingLoweredFrom) < 100
}

// origin is the same for a workload's replicas.
func (n neighbour) origin() origin {
	if n.workload != nil {
		return origin{workload: n.workload, share: n.Name}
	}
	return origin{holder: n.holder, share: n.Name}
}

type origin struct {
	workload      *workload
	holder, share string
}

// addNeighbour leaves out a share with a server of its own, which has none.
func (n *Node) addNeighbour(added neighbour) {
	if added.OwnServer {
		return
	}
	for _, slice := range added.Slices {
		n.neighbours[slice.UUID] = append(n.neighbours[slice.UUID], added)
	}
}

// warnAboutNeighbours names each share with no ceiling once, when it first meets one that has a ceiling.
// A server may span GPUs, but its clients contend only on the same one.
func (p *planner) warnAboutNeighbours(arrived neighbour) {
	if arrived.OwnServer {
		return
	}
	for _, gpu := range p.node.GPUs {
		if !arrived.IsOn(gpu.UUID) {
			continue
		}
		for _, other := range p.node.neighbours[gpu.UUID] {
			capped, uncapped := arrived, other
			if other.hasCeiling() {
				capped, uncapped = other, arrived
			}
			if capped.hasCeiling() == uncapped.hasCeiling() || p.uncapped[uncapped.origin()] {
				continue
			}
			p.uncapped[uncapped.origin()] = true
			p.warn(arrived.workload.Object, "%s has compute, but is in one MPS server on %s with %s, which has no ceiling and can hold it up; "+
				"give that share %s, set defaults: {compute: proportional} in the config, or give either one isolation: server",
				capped, gpu.Name(gpu.Index), uncapped, request.Annotation(uncapped.Name, request.KeyCompute))
		}
	}
}
