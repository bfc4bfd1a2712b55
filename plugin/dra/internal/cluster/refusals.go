package cluster

import (
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// avoidFor is how long an owner's new pods are steered from a node that refused one of them.
const avoidFor = 10 * time.Minute

// Refusals remembers which nodes have lately refused the pods of which owners. A replica that restarts learns again.
type Refusals struct {
	mu       sync.Mutex
	lastSeen map[ownerOnNode]time.Time
}

type ownerOnNode struct {
	owner types.UID
	node  string
}

// Add records that the node is refusing one of the owner's pods.
func (r *Refusals) Add(owner types.UID, node string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.lastSeen == nil {
		r.lastSeen = map[ownerOnNode]time.Time{}
	}
	maps.DeleteFunc(r.lastSeen, func(_ ownerOnNode, at time.Time) bool { return time.Since(at) > avoidFor })
	r.lastSeen[ownerOnNode{owner, node}] = time.Now()
}

// Nodes returns those that the owner's new pods should avoid, in order.
func (r *Refusals) Nodes(owner types.UID) (nodes []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for key, at := range r.lastSeen {
		if key.owner == owner && time.Since(at) <= avoidFor {
			nodes = append(nodes, key.node)
		}
	}
	slices.Sort(nodes)
	return nodes
}
