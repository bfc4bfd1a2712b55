package controller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/claim"
	"mpshare.dev/mpshare/plugin/dra/internal/cluster"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
)

const (
	// templateGrace keeps a new template until the pod that it was made for can be seen.
	templateGrace = 10 * time.Second
	// claimGrace is how long Kubernetes gets to replace a missing claim, so that a pod doesn't get two.
	claimGrace = 2 * time.Second
	// podClaimAnnotation has Kubernetes delete a claim once its pod has finished.
	podClaimAnnotation = "resource.kubernetes.io/pod-claim-name"
)

// templateReconciler keeps a claim template for as long as a pod that uses it waits for a node. While a pod
// waits, its claim follows the cluster: a node may have joined with GPUs of another size.
type templateReconciler struct {
	*cluster.Cluster
	events *kube.Events
	// missingSince has when each waiting pod was first seen without its claim.
	missingSince map[types.UID]time.Time
}

func addTemplates(mgr manager.Manager, c *cluster.Cluster, events *kube.Events) error {
	r := &templateReconciler{c, events, map[types.UID]time.Time{}}
	return builder.ControllerManagedBy(mgr).For(&resourcev1.ResourceClaimTemplate{}).Watches(&corev1.Pod{}, enqueueWaiting).Complete(r)
}

func (r *templateReconciler) Reconcile(ctx context.Context, group reconcile.Request) (reconcile.Result, error) {
	maps.DeleteFunc(r.missingSince, func(_ types.UID, since time.Time) bool { return time.Since(since) > time.Minute })
	pods, all, err := listWaiting(ctx, r, group)
	if err == nil && all == 0 {
		return r.deleteUnused(ctx, group.NamespacedName)
	}
	// A pod whose shares no claim can hold has none.
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return !slices.ContainsFunc(pod.Spec.ResourceClaims, claim.IsOurs) })
	if err != nil || len(pods) == 0 {
		return reconcile.Result{}, err
	}
	template, err := r.ensureTemplate(ctx, pods[0])
	if err != nil {
		recordRefusal(ctx, r.events, err, pods...)
		return reconcile.Result{RequeueAfter: recheckEvery}, nil
	}
	for _, pod := range pods {
		err = errors.Join(err, r.renewClaim(ctx, pod, template))
	}
	return recheckUnless(err)
}

func (r *templateReconciler) ensureTemplate(ctx context.Context, pod *corev1.Pod) (*resourcev1.ResourceClaimTemplate, error) {
	asked, err := request.ParsePod(pod.Annotations)
	if err != nil {
		return nil, err
	}
	template, err := claim.Template(pod.Annotations, asked, r.Nodes(), r.Config)
	if err != nil {
		return nil, err
	}
	return template, r.EnsureTemplate(ctx, pod.Namespace, template)
}

func (r *templateReconciler) deleteUnused(ctx context.Context, name client.ObjectKey) (reconcile.Result, error) {
	var template resourcev1.ResourceClaimTemplate
	if err := r.Get(ctx, name, &template); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if left := templateGrace - time.Since(template.CreationTimestamp.Time); left > 0 {
		return reconcile.Result{RequeueAfter: left}, nil
	}
	return reconcile.Result{}, r.DeleteIfUnchanged(ctx, &template)
}

// renewClaim deletes a pod's claim if it is out of date and not allocated. If Kubernetes makes no other,
// as its controller remembers a deleted claim for an hour, a later call makes one under the same name.
func (r *templateReconciler) renewClaim(ctx context.Context, pod *corev1.Pod, template *resourcev1.ResourceClaimTemplate) error {
	i := slices.IndexFunc(pod.Status.ResourceClaimStatuses, func(status corev1.PodResourceClaimStatus) bool {
		return status.Name == claim.Name && status.ResourceClaimName != nil
	})
	if i < 0 {
		return nil
	}
	name := client.ObjectKey{Namespace: pod.Namespace, Name: *pod.Status.ResourceClaimStatuses[i].ResourceClaimName}
	var old resourcev1.ResourceClaim
	err := r.Get(ctx, name, &old)
	if apierrors.IsNotFound(err) {
		return r.recreateClaim(ctx, pod, name.Name, template.Spec.DeepCopy())
	}
	upToDate := old.Labels[claim.SpecLabel] == template.Labels[claim.SpecLabel]
	if err != nil || upToDate || old.Status.Allocation != nil || old.DeletionTimestamp != nil {
		return err
	}
	delete(r.missingSince, pod.UID)
	return r.DeleteIfUnchanged(ctx, &old)
}

func (r *templateReconciler) recreateClaim(ctx context.Context, pod *corev1.Pod, name string, from *resourcev1.ResourceClaimTemplateSpec) error {
	if r.missingSince[pod.UID].IsZero() {
		r.missingSince[pod.UID] = time.Now()
	}
	if time.Since(r.missingSince[pod.UID]) < claimGrace {
		return nil
	}
	renewed := &resourcev1.ResourceClaim{ObjectMeta: from.ObjectMeta, Spec: from.Spec}
	renewed.Namespace, renewed.Name = pod.Namespace, name
	metav1.SetMetaDataAnnotation(&renewed.ObjectMeta, podClaimAnnotation, claim.Name)
	renewed.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID, Controller: new(true)}}
	if err := r.Create(ctx, renewed); client.IgnoreAlreadyExists(err) != nil {
		return fmt.Errorf("renew the claim of pod %s/%s: %w", pod.Namespace, pod.Name, err)
	}
	return nil
}
