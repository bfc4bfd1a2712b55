package inventory

import (
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/size"
)

// What a Node carries on a cluster without DRA.
const (
	// LayoutLabel has the node's Layout.
	LayoutLabel = Prefix + "layout"
	// GPUsAnnotation has the Node, as JSON.
	GPUsAnnotation = Prefix + "gpus"

	memoryResource  = Prefix + "memory-mib"
	computeResource = Prefix + "compute"
)

// Resources spells a load as extended resources.
func Resources(load booking.Load) corev1.ResourceList {
	return corev1.ResourceList{memoryResource: count(load.Memory), computeResource: count(load.Compute)}
}

// Total is what the counted pods can have of a node: what is free, and what those that hold shares asked the scheduler for.
// It never falls below what all of them asked for, as a kubelet that restarts would then end some.
func Total(status api.Status, counted []*corev1.Pod) booking.Load {
	var total, asked booking.Load
	n := Of(status)
	for _, g := range n.GPUs {
		if State(g) == Ready {
			total = total.Plus(n.free(g))
		}
	}
	for _, pod := range counted {
		requests := pod.Spec.Containers[0].Resources.Requests
		load := booking.Load{Memory: size.MiB(new(requests[memoryResource]).Value()), Compute: int(new(requests[computeResource]).Value())}
		asked = asked.Plus(load)
		if slices.ContainsFunc(status.Shares, func(share api.ShareStatus) bool { return share.ID == string(pod.UID) }) {
			total = total.Plus(load)
		}
	}
	return booking.Load{Memory: max(total.Memory, asked.Memory), Compute: max(total.Compute, asked.Compute)}
}

// FromNodes reads GPUsAnnotation, and leaves out the nodes that have none that can be read.
func FromNodes(published []corev1.Node) []Node {
	var nodes []Node
	for _, object := range published {
		n := Node{Name: object.Name}
		if err := json.Unmarshal([]byte(object.Annotations[GPUsAnnotation]), &n); err == nil {
			nodes = append(nodes, n)
		}
	}
	return sortByName(nodes)
}
