package agent

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	coreinformers "k8s.io/client-go/informers/core/v1"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
)

// resendEvery puts the totals back on a Node that was registered anew.
const resendEvery = 30 * time.Second

// totals publishes the node's GPUs on a cluster without DRA.
type totals struct {
	*agent
	// counted has the node's unfinished pods that ask for the extended resources.
	counted corelisters.PodLister
	sent    []byte
	sentAt  time.Time
}

func startTotals(ctx context.Context, a *agent) *totals {
	informer := coreinformers.NewFilteredPodInformer(a.client, metav1.NamespaceAll, 0, nil, func(options *metav1.ListOptions) {
		options.LabelSelector, options.FieldSelector = api.ModeLabel+"="+string(kube.Totals), api.UnfinishedPods+",spec.nodeName="+a.Node
	})
	go informer.RunWithContext(ctx)
	cache.WaitForCacheSync(ctx.Done(), informer.HasSynced)
	return &totals{agent: a, counted: corelisters.NewPodLister(informer.GetIndexer())}
}

func (t *totals) publish(ctx context.Context) error {
	status, err := t.status()
	if err != nil || status.Starting { // Its bookings aren't known, so the last totals stay.
		return err
	}
	n := inventory.Of(status)
	gpus, err := json.Marshal(n)
	if err != nil {
		return err
	}
	var change struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Status   struct {
			Capacity    corev1.ResourceList `json:"capacity"`
			Allocatable corev1.ResourceList `json:"allocatable"`
		} `json:"status"`
	}
	change.Metadata.Labels = map[string]string{inventory.LayoutLabel: n.Layout()}
	change.Metadata.Annotations = map[string]string{inventory.GPUsAnnotation: string(gpus)}
	counted, _ := t.counted.List(labels.Everything()) // A list in memory can't fail.
	change.Status.Capacity = inventory.Resources(inventory.Total(status, counted))
	change.Status.Allocatable = change.Status.Capacity // kubelet would copy it, but seconds later.
	patch, err := json.Marshal(change)
	if err != nil || bytes.Equal(patch, t.sent) && time.Since(t.sentAt) < resendEvery {
		return err
	}
	if _, err := t.client.CoreV1().Nodes().PatchStatus(ctx, t.Node, patch); err != nil {
		return fmt.Errorf("publish the node's totals: %w", err)
	}
	t.sent, t.sentAt = patch, time.Now()
	return nil
}
