package controller

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/claim"
)

const (
	// templateGrace keeps a new template until the pod that it was made for can be seen.
	templateGrace = 10 * time.Second
	// claimGrace is how long Kubernetes gets to replace a missing claim, so that a pod doesn't get two.
	claimGrace = 2 * time.Second
	// podClaimAnnotation has Kubernetes delete a claim once its pod has finished.
	podClaimAnnotation = "resource.kubernetes.io/pod-claim-name"
)

// renewClaims gives a group of pods their template and claims, or an event that says why there is none.
func (r *waitingReconciler) renewClaims(ctx context.Context, pods []corev1.Pod, asked request.Pod) error {
	template, err := claim.Template(pods[0].Annotations, asked, r.Nodes(), r.Config)
	if err == nil {
		err = r.EnsureTemplate(ctx, pods[0].Namespace, template)
	}
	if err != nil {
		recordRefusal(ctx, r.events, err, pods...)
		return nil
	}
	maps.DeleteFunc(r.missingSince, func(_ types.UID, since time.Time) bool { return time.Since(since) > time.Minute })
	for _, pod := range pods {
		err = errors.Join(err, r.renewClaim(ctx, &pod, template))
	}
	return err
}

func (r *waitingReconciler) deleteTemplate(ctx context.Context, name client.ObjectKey) (reconcile.Result, error) {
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
func (r *waitingReconciler) renewClaim(ctx context.Context, pod *corev1.Pod, template *resourcev1.ResourceClaimTemplate) error {
	name := client.ObjectKey{Namespace: pod.Namespace, Name: claim.NameOf(pod)}
	if name.Name == "" {
		return nil
	}
	var old resourcev1.ResourceClaim
	if err := r.Get(ctx, name, &old, client.UnsafeDisableDeepCopy); !apierrors.IsNotFound(err) {
		upToDate := old.Labels[claim.SpecLabel] == template.Labels[claim.SpecLabel]
		if err != nil || upToDate || old.Status.Allocation != nil || old.DeletionTimestamp != nil {
			return err
		}
		delete(r.missingSince, pod.UID)
		return r.DeleteIfUnchanged(ctx, &old)
	}
	r.missingSince[pod.UID] = cmp.Or(r.missingSince[pod.UID], time.Now())
	if time.Since(r.missingSince[pod.UID]) < claimGrace {
		return nil
	}
	from := template.Spec.DeepCopy()
	renewed := &resourcev1.ResourceClaim{ObjectMeta: from.ObjectMeta, Spec: from.Spec}
	renewed.Namespace, renewed.Name = name.Namespace, name.Name
	metav1.SetMetaDataAnnotation(&renewed.ObjectMeta, podClaimAnnotation, claim.Name)
	renewed.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID, Controller: new(true)}}
	if err := r.Create(ctx, renewed); client.IgnoreAlreadyExists(err) != nil {
		return fmt.Errorf("renew the claim of pod %s/%s: %w", pod.Namespace, pod.Name, err)
	}
	return nil
}
