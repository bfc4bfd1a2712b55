// Package inventory is how a node's GPUs appear in the Kubernetes API, both ways: as DRA devices,
// or on a cluster without DRA as totals on the Node.
package inventory

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
)

// Driver names the DRA driver and the DeviceClass.
const Driver = "mpshare.dev"

// Prefix starts the labels and resources that mpshare-dra writes, which keeps them apart from requests.
const Prefix = "scheduler." + Driver + "/"

// Node is a node's GPUs, in its order.
type Node struct {
	Name          string        `json:"-"`
	ComputeBudget int           `json:"computeBudget"`
	GPUs          []booking.GPU `json:"gpus"`
	// Pods has what each counted pod holds, by its uid. In mode dra it is nil, as claims say that.
	Pods map[types.UID]Holding `json:"pods,omitempty"`
	// LacksSizeCapacity is true of a node that still runs the first release.
	LacksSizeCapacity bool `json:"-"`
}

// Holding is what one pod or claim has of a node's GPUs, by their UUIDs.
type Holding map[string]booking.Load

// HoldingOf sums shares.
func HoldingOf(shares []booking.Share) Holding {
	h := Holding{}
	for _, share := range shares {
		for _, slice := range share.Slices {
			h[slice.UUID] = h[slice.UUID].Plus(booking.Load{Memory: slice.Memory, Compute: share.Compute, Shares: 1})
		}
	}
	return h
}

// Total sums it over the GPUs.
func (h Holding) Total() (total booking.Load) {
	for _, load := range h {
		total = total.Plus(load)
	}
	return total
}

// Of returns the GPUs that the operator has given to mpshare, usable or not.
func Of(status api.Status) Node {
	gpus := slices.DeleteFunc(status.Placement(), func(g booking.GPU) bool { return g.UnusableCode == booking.NotSelected })
	return Node{ComputeBudget: status.Config.ComputeBudget(), GPUs: gpus}
}

// Emptied returns the GPUs with nothing booked or closed.
func (n Node) Emptied() []booking.GPU {
	gpus := slices.Clone(n.GPUs)
	for i := range gpus {
		gpus[i].Closed, gpus[i].Foreign, gpus[i].Booked = nil, 0, booking.Load{}
	}
	return gpus
}

// Layout is the same for nodes whose GPUs are alike in all but their UUIDs.
func (n Node) Layout() string {
	hash := sha256.New()
	for _, g := range n.GPUs {
		first := slices.IndexFunc(n.GPUs, func(other booking.GPU) bool { return group(other) == group(g) })
		fmt.Fprintf(hash, "%d %q %d %d;", g.Index, g.Model, g.Usable, first)
	}
	return fmt.Sprintf("%x", hash.Sum(nil)[:5])
}

// Slot names the GPU at this index on every node of a layout.
func Slot(layout string, index int) string { return fmt.Sprintf("%s-%d", layout, index) }

// group names the GPUs that one share may span.
func group(g booking.GPU) string {
	if g.Unusable == "" && g.IsMIG() {
		return "mig"
	}
	return g.Pool
}

// The states of a GPU, beside the reasons for which mpsd closes one.
const (
	Ready  = "ready"
	unused = "unused"
)

// State is Ready, or says in a word why the GPU takes no new share.
func State(g booking.GPU) string {
	switch {
	case g.Unusable != "":
		return unused
	case g.Closed != nil:
		return string(g.Closed.Reason)
	}
	return Ready
}

func sortByName(nodes []Node) []Node {
	slices.SortFunc(nodes, func(a, b Node) int { return cmp.Compare(a.Name, b.Name) })
	return nodes
}
