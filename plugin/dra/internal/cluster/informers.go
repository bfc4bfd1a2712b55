package cluster

import (
	"context"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/plugin/dra/internal/claim"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
)

// Selectors has the kinds that a mode watches, each limited to mpshare's own objects.
func Selectors(mode kube.Mode) map[client.Object]cache.ByObject {
	has := func(label string) labels.Selector {
		selector, _ := labels.Parse(label) // Our own labels are well formed.
		return selector
	}
	kinds := map[client.Object]cache.ByObject{}
	kinds[&corev1.Pod{}] = cache.ByObject{Label: has(api.ModeLabel), Field: fields.ParseSelectorOrDie(kube.PendingPods)}
	if mode == kube.Totals {
		kinds[&corev1.Node{}] = cache.ByObject{Label: has(inventory.LayoutLabel)}
		return kinds
	}
	kinds[&resourcev1.ResourceSlice{}] = cache.ByObject{Field: fields.ParseSelectorOrDie(kube.OurSlices)}
	kinds[&resourcev1.ResourceClaim{}] = cache.ByObject{Label: has(claim.SpecLabel)}
	kinds[&resourcev1.ResourceClaimTemplate{}] = cache.ByObject{Label: has(claim.SpecLabel)}
	return kinds
}

// Watch has informers fill every kind of Selectors before anything else starts, and sets Nodes.
func (c *Cluster) Watch(ctx context.Context, informers cache.Informers) error {
	var nodes atomic.Pointer[func() []inventory.Node] // It decodes them once, when first asked after a change.
	invalidate := func(any) { nodes.Store(new(sync.OnceValue(c.listNodes))) }
	invalidate(nil)
	c.Nodes = func() []inventory.Node { return (*nodes.Load())() }
	for kind := range Selectors(c.Mode) {
		informer, err := informers.GetInformer(ctx, kind)
		if err != nil {
			return err
		}
		switch kind.(type) {
		case *corev1.Node, *resourcev1.ResourceSlice:
			_, err = informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
				AddFunc: invalidate, DeleteFunc: invalidate, UpdateFunc: func(_, next any) { invalidate(next) },
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// listNodes ignores errors, as an informer that has synced has none.
func (c *Cluster) listNodes() []inventory.Node {
	if c.Mode == kube.Totals {
		var nodes corev1.NodeList
		_ = c.List(context.Background(), &nodes, client.UnsafeDisableDeepCopy)
		return inventory.FromNodes(nodes.Items)
	}
	var published resourcev1.ResourceSliceList
	_ = c.List(context.Background(), &published, client.UnsafeDisableDeepCopy)
	return inventory.FromSlices(published.Items)
}
