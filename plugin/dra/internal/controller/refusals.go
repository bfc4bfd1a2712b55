package controller

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/cluster"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
	"mpshare.dev/mpshare/plugin/dra/internal/webhook"
)

var refusalLine = regexp.MustCompile(`mpshare: ([a-z-]+): (.*)`)

// refusedReconciler records an event on each pod that its node refuses, and in mode totals evicts it if it would run elsewhere.
type refusedReconciler struct {
	*cluster.Cluster
	events     *kube.Events
	evictAfter time.Duration
	refused    map[client.ObjectKey]refusedPod
}

type refusedPod struct {
	uid   types.UID
	since time.Time
}

func addRefused(mgr manager.Manager, c *cluster.Cluster, events *kube.Events, evictAfter time.Duration) error {
	r := &refusedReconciler{c, events, evictAfter, map[client.ObjectKey]refusedPod{}}
	forPods := func(name string) *builder.Builder {
		return builder.ControllerManagedBy(mgr).Named(name).For(&corev1.Pod{})
	}
	return errors.Join(forPods("refused").Complete(r),
		forPods("steering").WithOptions(controller.Options{NeedLeaderElection: new(false)}).Complete(reconcile.Func(r.remember)))
}

// remember writes nothing to the cluster. It runs on every replica, as any of them may admit the pod's replacement.
func (r *refusedReconciler) remember(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	pod, why, err := r.getRefused(ctx, req)
	if why == nil || !r.isMovable(pod, why) {
		return reconcile.Result{}, err
	}
	r.Refusals.Add(metav1.GetControllerOf(pod).UID, pod.Spec.NodeName)
	return reconcile.Result{RequeueAfter: recheckEvery}, nil
}

func (r *refusedReconciler) Reconcile(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	pod, why, err := r.getRefused(ctx, req)
	if why == nil {
		delete(r.refused, req.NamespacedName)
		return reconcile.Result{}, err
	}
	recordRefusal(ctx, r.events, why, *pod)
	if r.refused[req.NamespacedName].uid != pod.UID { // A StatefulSet's new pod has the old one's name.
		r.refused[req.NamespacedName] = refusedPod{pod.UID, time.Now()}
	}
	overdue := r.evictAfter > 0 && time.Since(r.refused[req.NamespacedName].since) > r.evictAfter
	if overdue && r.isMovable(pod, why) && !webhook.AvoidsItsNode(pod) && r.fitsElsewhere(pod) {
		delete(r.refused, req.NamespacedName) // If it stays, it isn't tried again at once.
		err = r.evict(ctx, pod, why)
	}
	return recheckUnless(err)
}

// getRefused returns a pod, and the refusal for which one of its containers waits, if there is one.
func (r *refusedReconciler) getRefused(ctx context.Context, req reconcile.Request) (*corev1.Pod, *refusal.Error, error) {
	pod := &corev1.Pod{}
	if err := r.Get(ctx, req.NamespacedName, pod); err != nil || pod.DeletionTimestamp != nil {
		return nil, nil, client.IgnoreNotFound(err)
	}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if waiting := status.State.Waiting; waiting != nil {
			if found := refusalLine.FindStringSubmatch(waiting.Message); found != nil {
				return pod, &refusal.Error{Reason: refusal.Reason(found[1]), Detail: found[2]}, nil
			}
		}
	}
	return pod, nil, nil
}

func (r *refusedReconciler) isMovable(pod *corev1.Pod, why *refusal.Error) bool {
	return r.Mode == kube.Totals && metav1.GetControllerOf(pod) != nil && why.Reason != refusal.InvalidRequest
}

// fitsElsewhere keeps pods from going round nodes that are all full.
func (r *refusedReconciler) fitsElsewhere(pod *corev1.Pod) bool {
	asked, err := request.ParsePod(pod.Annotations)
	refusing := append(r.Refusals.Nodes(metav1.GetControllerOf(pod).UID), pod.Spec.NodeName)
	return err == nil && slices.ContainsFunc(r.Nodes(), func(n inventory.Node) bool {
		_, err := placement.Place(n.GPUs, r.Config, placement.Ask{Pod: asked, Namespace: pod.Namespace, Capped: true})
		return err == nil && !slices.Contains(refusing, n.Name)
	})
}

func (r *refusedReconciler) evict(ctx context.Context, pod *corev1.Pod, why *refusal.Error) error {
	if replaced, err := r.isReplacedForFree(ctx, pod); !replaced {
		return err
	}
	unchanged := &metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &pod.UID, ResourceVersion: &pod.ResourceVersion}}
	eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}, DeleteOptions: unchanged}
	if err := r.SubResource("eviction").Create(ctx, pod, eviction); err != nil {
		return cluster.IgnoreStale(err)
	}
	r.events.Record(ctx, holderOf(pod), time.Time{}, kube.Evicted,
		fmt.Sprintf("Evicted, as another node has room and %s keeps refusing it: %v", pod.Spec.NodeName, why))
	return nil
}

// isReplacedForFree reports whether the pod's owner puts a new pod on another node, at no cost. An eviction
// uses up one of a Job's attempts, unless its podFailurePolicy ignores disruptions.
func (r *refusedReconciler) isReplacedForFree(ctx context.Context, pod *corev1.Pod) (bool, error) {
	switch owner := metav1.GetControllerOf(pod); owner.APIVersion + " " + owner.Kind {
	case "apps/v1 ReplicaSet", "apps/v1 StatefulSet", "v1 ReplicationController":
		return true, nil
	case "batch/v1 Job":
		var job batchv1.Job
		err := r.Get(ctx, client.ObjectKey{Namespace: pod.Namespace, Name: owner.Name}, &job)
		return err == nil && ignoresDisruption(job.Spec.PodFailurePolicy), client.IgnoreNotFound(err)
	}
	return false, nil
}

// ignoresDisruption looks at the first rule alone, as any before the right one might match too.
func ignoresDisruption(policy *batchv1.PodFailurePolicy) bool {
	disrupted := batchv1.PodFailurePolicyOnPodConditionsPattern{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue}
	return policy != nil && len(policy.Rules) > 0 && policy.Rules[0].Action == batchv1.PodFailurePolicyActionIgnore &&
		slices.Contains(policy.Rules[0].OnPodConditions, disrupted)
}
