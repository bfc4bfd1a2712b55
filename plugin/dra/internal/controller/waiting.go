package controller

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/claim"
	"mpshare.dev/mpshare/plugin/dra/internal/cluster"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
)

// waitingIndex groups the pods that wait for a node by their request, so that a workload's pods are one item in a work queue.
const waitingIndex = "waiting"

// waitingKeys returns the name of a waiting pod's claim template, or the name that it would have in mode dra.
func waitingKeys(object client.Object) []string {
	pod := object.(*corev1.Pod)
	if pod.Spec.NodeName != "" || pod.DeletionTimestamp != nil || request.Filter(pod.Annotations) == nil {
		return nil
	}
	for _, c := range pod.Spec.ResourceClaims {
		if claim.IsOurs(c) && c.ResourceClaimTemplateName != nil {
			return []string{*c.ResourceClaimTemplateName}
		}
	}
	return []string{claim.TemplateName(pod.Annotations)}
}

var enqueueWaiting = handler.EnqueueRequestsFromMapFunc(func(_ context.Context, pod client.Object) (requests []reconcile.Request) {
	for _, key := range waitingKeys(pod) {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKey{Namespace: pod.GetNamespace(), Name: key}})
	}
	return requests
})

// urgentUpdates leaves the others, such as a pod being bound, to a group's next recheck, as that looks at each of its pods.
var urgentUpdates = predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
	before, after := e.ObjectOld.(*corev1.Pod), e.ObjectNew.(*corev1.Pod)
	return !inventory.IsUnschedulable(before) && inventory.IsUnschedulable(after) ||
		!maps.Equal(request.Filter(before.Annotations), request.Filter(after.Annotations))
}}

// waitingReconciler takes a group of waiting pods. It records an event that says why they wait. In mode dra it keeps their
// claim template for as long as they wait, and their claims up to date: a node may have joined with GPUs of another size.
type waitingReconciler struct {
	*cluster.Cluster
	events *kube.Events
	// missingSince has when each waiting pod was first seen without its claim.
	missingSince map[types.UID]time.Time
	// nextLook has when each may next be told why it has no room.
	nextLook map[types.UID]time.Time
}

func addWaiting(ctx context.Context, mgr manager.Manager, c *cluster.Cluster, events *kube.Events) error {
	b := builder.ControllerManagedBy(mgr).Named("waiting").Watches(&corev1.Pod{}, enqueueWaiting, builder.WithPredicates(urgentUpdates))
	if c.Mode == kube.DRA {
		b = b.For(&resourcev1.ResourceClaimTemplate{})
	}
	return errors.Join(mgr.GetFieldIndexer().IndexField(ctx, &corev1.Pod{}, waitingIndex, waitingKeys),
		b.Complete(&waitingReconciler{c, events, map[types.UID]time.Time{}, map[types.UID]time.Time{}}))
}

func (r *waitingReconciler) Reconcile(ctx context.Context, group reconcile.Request) (reconcile.Result, error) {
	var list corev1.PodList
	inGroup := client.MatchingFields{waitingIndex: group.Name}
	err := r.List(ctx, &list, client.InNamespace(group.Namespace), inGroup, client.UnsafeDisableDeepCopy)
	if err == nil && len(list.Items) == 0 && r.Mode == kube.DRA {
		return r.deleteTemplate(ctx, group.NamespacedName)
	} else if err != nil || len(list.Items) == 0 {
		return reconcile.Result{}, err
	}
	// A pod whose annotations were changed while the webhook was away keeps the template, but has no say in it.
	pods := slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool { return claim.TemplateName(pod.Annotations) != group.Name })
	if len(pods) == 0 {
		return recheckUnless(nil)
	}
	asked, err := request.ParsePod(pods[0].Annotations)
	if err != nil {
		recordRefusal(ctx, r.events, err, pods...)
		return recheckUnless(nil)
	}
	if why := r.Unschedulable(group.Namespace, asked); why != nil {
		recordRefusal(ctx, r.events, why, pods...)
	} else {
		r.explain(ctx, pods, placement.Ask{Pod: asked, Namespace: group.Namespace})
	}
	if r.Mode == kube.DRA && claim.Fits(asked) {
		err = r.renewClaims(ctx, pods, asked)
	}
	return recheckUnless(err)
}

func recordRefusal(ctx context.Context, events *kube.Events, why error, pods ...corev1.Pod) {
	for _, pod := range pods {
		events.Record(ctx, holderOf(&pod), time.Time{}, kube.Refused, why.Error())
	}
}

func holderOf(pod *corev1.Pod) api.Holder {
	return api.Holder{Kind: api.KindPod, ID: string(pod.UID), Namespace: pod.Namespace, Name: pod.Name}
}
