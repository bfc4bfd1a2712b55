package webhook

import (
	"context"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/dra/claim"
	"mpshare.dev/mpshare/internal/dra/inventory"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
)

// cluster mirrors mpshare's own objects, and no others.
type cluster struct {
	// pods has those that are still Pending.
	pods      kube.Mirror[*corev1.Pod]
	templates kube.Mirror[*resourcev1.ResourceClaimTemplate]
	claims    kube.Mirror[*resourcev1.ResourceClaim]
	// nodes returns the GPUs. Callers must not change them.
	nodes   func() []inventory.Node
	changed wait.Trigger
}

// watch returns once the mirrors are full.
func watch(ctx context.Context, client kubernetes.Interface, mode kube.Mode) (*cluster, error) {
	c := &cluster{changed: wait.NewTrigger()}
	core, resources := client.CoreV1().RESTClient(), client.ResourceV1().RESTClient()
	c.pods = kube.Follow(ctx, core, "pods", &corev1.Pod{}, api.ModeLabel, kube.PendingPods, c.changed)
	if mode == kube.DRA {
		c.templates = kube.Follow(ctx, resources, "resourceclaimtemplates", &resourcev1.ResourceClaimTemplate{}, claim.SpecLabel, "", c.changed)
		c.claims = kube.Follow(ctx, resources, "resourceclaims", &resourcev1.ResourceClaim{}, claim.SpecLabel, "", nil)
		c.nodes = cached(kube.Follow(ctx, resources, "resourceslices", &resourcev1.ResourceSlice{}, "", kube.OurSlices, c.changed), inventory.FromSlices)
	} else {
		c.nodes = cached(kube.Follow(ctx, core, "nodes", &corev1.Node{}, inventory.LayoutLabel, "", nil), inventory.FromNodes)
	}
	return c, ctx.Err()
}

// cached reads the nodes again only after a change.
func cached[T runtime.Object](m kube.Mirror[T], read func([]T) []inventory.Node) func() []inventory.Node {
	type reading struct {
		changes int64
		nodes   []inventory.Node
	}
	var last atomic.Pointer[reading]
	return func() []inventory.Node {
		r, changes := last.Load(), m.Changes()
		if r == nil || r.changes != changes {
			r = &reading{changes, read(m.List())}
			last.Store(r)
		}
		return r.nodes
	}
}
