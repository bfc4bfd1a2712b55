package plan

import (
	"cmp"
	"strings"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/size"
)

// EmptyNode is a node on which nothing is booked.
func EmptyNode(n node.Node, cfg config.Config) *Node {
	return &Node{
		Driver: n.Driver, GPUs: placement.Layout(n, cfg), NamespaceUsed: map[string]size.MiB{}, neighbours: map[string][]neighbour{},
	}
}

// LiveNode is a node as its mpsd reports it.
func LiveNode(status api.Status) *Node {
	n := &Node{Driver: status.Driver, GPUs: status.Placement(), NamespaceUsed: status.NamespaceUsed(), neighbours: map[string][]neighbour{}}
	for _, held := range status.Shares {
		share := booking.Share{
			Name: held.Container, Compute: held.Compute, Ceiling: held.Ceiling, CeilingLoweredFrom: held.CeilingLoweredFrom,
			OwnServer: held.Isolation == booking.IsolationServer,
		}
		for _, uuid := range held.GPUs {
			share.Slices = append(share.Slices, booking.Slice{UUID: uuid})
		}
		n.addNeighbour(neighbour{Share: share, holder: held.Holder().String()})
	}
	if len(n.GPUs) == 0 && status.Problem != "" {
		n.Down = &refusal.Error{Reason: refusal.NotReady, Detail: status.Problem}
		for _, reason := range refusal.Reasons() {
			if detail, found := strings.CutPrefix(status.Problem, (&refusal.Error{Reason: reason}).Error()); found {
				n.Down = &refusal.Error{Reason: reason, Detail: detail}
			}
		}
	}
	return n
}

// Reconfigure lays the GPUs out by another config, and keeps what is booked on them and wrong with them.
func (n *Node) Reconfigure(cfg config.Config) {
	hardware := node.Node{Driver: n.Driver}
	for _, gpu := range n.GPUs {
		hardware.GPUs = append(hardware.GPUs, gpu.GPU)
	}
	for i, laid := range placement.Layout(hardware, cfg) {
		gpu := &n.GPUs[i]
		if gpu.UnusableCode == booking.NotSelected {
			gpu.Unusable, gpu.UnusableCode = "", ""
		}
		gpu.Pool, gpu.Usable, gpu.Unusable = laid.Pool, laid.Usable, cmp.Or(laid.Unusable, gpu.Unusable)
		gpu.UnusableCode = cmp.Or(laid.UnusableCode, gpu.UnusableCode)
	}
}
