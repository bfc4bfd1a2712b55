package controller

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/claim"
	"mpshare.dev/mpshare/plugin/dra/internal/cluster"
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

// listWaiting returns a group's pods, which callers must not change. Those whose annotations
// were changed while the webhook was away are only counted: the group's request is no longer theirs.
func listWaiting(ctx context.Context, c client.Reader, group reconcile.Request) (pods []*corev1.Pod, all int, err error) {
	var list corev1.PodList
	inGroup := client.MatchingFields{waitingIndex: group.Name}
	err = c.List(ctx, &list, client.InNamespace(group.Namespace), inGroup, client.UnsafeDisableDeepCopy)
	for i := range list.Items {
		if claim.TemplateName(list.Items[i].Annotations) == group.Name {
			pods = append(pods, &list.Items[i])
		}
	}
	return pods, len(list.Items), err
}

// unschedulableReconciler records an event on each pod that no node could hold.
type unschedulableReconciler struct {
	*cluster.Cluster
	events *kube.Events
}

func addUnschedulable(mgr manager.Manager, c *cluster.Cluster, events *kube.Events) error {
	r := &unschedulableReconciler{c, events}
	return builder.ControllerManagedBy(mgr).Named("unschedulable").Watches(&corev1.Pod{}, enqueueWaiting).Complete(r)
}

func (r *unschedulableReconciler) Reconcile(ctx context.Context, group reconcile.Request) (reconcile.Result, error) {
	pods, _, err := listWaiting(ctx, r, group)
	if err != nil || len(pods) == 0 {
		return reconcile.Result{}, err
	}
	asked, err := request.ParsePod(pods[0].Annotations)
	if err != nil {
		recordRefusal(ctx, r.events, refusal.From(err), pods...)
	} else if why := r.Unschedulable(group.Namespace, asked); why != nil {
		recordRefusal(ctx, r.events, why, pods...)
	}
	return reconcile.Result{RequeueAfter: recheckEvery}, nil
}

func recordRefusal(ctx context.Context, events *kube.Events, why error, pods ...*corev1.Pod) {
	for _, pod := range pods {
		events.Record(ctx, holderOf(pod), time.Time{}, kube.Refused, why.Error())
	}
}

func holderOf(pod *corev1.Pod) api.Holder {
	return api.Holder{Kind: api.KindPod, ID: string(pod.UID), Namespace: pod.Namespace, Name: pod.Name}
}
