// Package webhook is admission. It refuses malformed requests, and gives a pod what the scheduler counts:
// a claim, or without DRA an extended resource. What happens to the pod afterwards is package controller's.
package webhook

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	admissionv1 "k8s.io/api/admission/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/manifest"
	"mpshare.dev/mpshare/internal/plan"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/cluster"
)

// Serve answers the API server until ctx ends. Once leaving is closed, it ends each connection with its next answer:
// the API server doesn't repeat a request that it sends just as an idle connection is closed.
func Serve(ctx context.Context, c *cluster.Cluster, address string, certificate func() *tls.Certificate, leaving <-chan struct{}) error {
	host, service, err := net.SplitHostPort(address)
	port, errPort := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err := cmp.Or(err, errPort); err != nil {
		return fmt.Errorf("serve the webhook: %w", err)
	}
	server := webhook.NewServer(webhook.Options{Host: host, Port: port, TLSOpts: []func(*tls.Config){func(config *tls.Config) {
		config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate(), nil }
	}}})
	register := func(path string, admit http.Handler) {
		server.Register(path, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			select {
			case <-leaving:
				w.Header().Set("Connection", "close")
			default:
			}
			admit.ServeHTTP(w, r)
		}))
	}
	register("/admit", counted(handler{c}.Handle))
	register("/admit/claims", counted(handler{c}.checkClaim))
	register("/admit/advice", counted(handler{c}.advise))
	register("/admit/finalizers", &admission.Webhook{Handler: admission.HandlerFunc(addFinalizer)})
	server.Register("/readyz", http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	return server.Start(ctx)
}

var admissions = promauto.With(metrics.Registry).NewCounterVec(prometheus.CounterOpts{
	Name: "mpshare_webhook_admissions_total", Help: "Objects that the webhook has allowed or denied.",
}, []string{"result"})

func counted(handle admission.HandlerFunc) *admission.Webhook {
	results := map[bool]prometheus.Counter{true: admissions.WithLabelValues("allowed"), false: admissions.WithLabelValues("denied")}
	return &admission.Webhook{Handler: admission.HandlerFunc(func(ctx context.Context, req admission.Request) admission.Response {
		response := handle(ctx, req)
		results[response.Allowed].Inc()
		return response
	})}
}

type handler struct{ *cluster.Cluster }

// Handle checks a pod or a workload. It mutates a new pod, and a new Job that Kueue is to count.
func (h handler) Handle(ctx context.Context, req admission.Request) admission.Response {
	object, annotations := decode(req.Object.Raw)
	if object == nil {
		return admission.Allowed("")
	}
	isPod, unchanged := req.Kind.Kind == "Pod", false
	if req.Operation == admissionv1.Update {
		_, before := decode(req.OldObject.Raw)
		unchanged = maps.Equal(before, annotations)
		if isPod {
			return checkPodUpdate(req, unchanged)
		}
		if unchanged && annotations != nil { // An object that was malformed before the webhook came can still be scaled and deleted.
			return admission.Allowed("")
		}
	}
	defaults, err := h.DefaultsOf(ctx, req.Namespace)
	if err != nil {
		return deny(err)
	}
	asked, warnings, err := h.validate(req.Namespace, defaults, object)
	var response admission.Response
	switch {
	case err != nil && !unchanged:
		response = deny(err)
	case asked != nil && isPod:
		response = patch(req, func(pod *corev1.Pod) ([]string, error) {
			pod.Namespace = req.Namespace
			return h.mutate(ctx, pod, defaults, *asked, req.DryRun != nil && *req.DryRun)
		})
	case asked != nil && req.Kind.Group == batchv1.GroupName && req.Kind.Kind == "Job" && req.Operation == admissionv1.Create:
		response = patch(req, func(job *batchv1.Job) ([]string, error) { return nil, h.countQueued(job, *asked) })
	default:
		response = admission.Allowed("")
	}
	response.Warnings = append(warnings, response.Warnings...)
	return response
}

// checkPodUpdate keeps a pod as it was counted, so that it escapes neither its quota nor preemption.
func checkPodUpdate(req admission.Request, sameRequest bool) admission.Response {
	var before, after metav1.PartialObjectMetadata
	err := errors.Join(json.Unmarshal(req.OldObject.Raw, &before), json.Unmarshal(req.Object.Raw, &after))
	switch {
	case err != nil:
		return deny(err)
	case !sameRequest:
		return deny(refusal.New(refusal.InvalidRequest, "a pod's share can't be changed once it is created; create the pod again"))
	case before.Labels[api.ModeLabel] != after.Labels[api.ModeLabel]:
		return deny(refusal.New(refusal.InvalidRequest, "the label %s is mpshare's own, and can't be changed", api.ModeLabel))
	}
	return admission.Allowed("")
}

// validate runs plan's checks, which are the node's and those that need the pod's list of containers.
// It returns what the object's pods ask for, or nil if none of their containers gets a share.
func (h handler) validate(
	namespace string, defaults request.NamespaceDefaults, object *manifest.Object,
) (asked *request.Pod, warnings []string, err error) {
	object.Replicas, object.Namespace = 1, namespace
	objects := []*manifest.Object{{Kind: "Namespace", Name: namespace, Defaults: defaults}, object}
	result, where := plan.Admit(objects, h.Config, nil), object.String()+": "
	for _, warning := range result.Warnings {
		warnings = append(warnings, "mpshare: "+strings.TrimPrefix(warning, where))
	}
	if i := slices.IndexFunc(result.Entries, func(e plan.Entry) bool { return e.Refused != nil }); i >= 0 {
		refused := result.Entries[i].Refused
		detail := strings.TrimPrefix(refused.Detail, where)
		if len(defaults) > 0 {
			detail += fmt.Sprintf(` (the namespace has defaults; a pod that needs no share says %s: "true")`, request.Skip)
		}
		return nil, warnings, refusal.New(refused.Reason, "%s", detail)
	}
	if len(result.Entries) == 0 {
		return nil, warnings, nil
	}
	asked = &result.Entries[0].Request
	switch why := h.Unschedulable(namespace, *asked); {
	case why == nil:
	case why.Reason == refusal.NotAllowed: // The scheduler would set room aside for it all the same.
		return nil, warnings, why
	default: // A node may yet join.
		warnings = append(warnings, why.Error())
	}
	return asked, warnings, nil
}

// patch compares the object as we decode it before and after, so that it leaves alone the fields that a newer Kubernetes has added.
func patch[T corev1.Pod | batchv1.Job | resourcev1.ResourceClaim](
	req admission.Request, mutate func(*T) (warnings []string, err error),
) admission.Response {
	var object T
	if err := json.Unmarshal(req.Object.Raw, &object); err != nil {
		return deny(err)
	}
	before, _ := json.Marshal(object) // These always encode.
	warnings, err := mutate(&object)
	if err != nil {
		return deny(err)
	}
	after, _ := json.Marshal(object)
	return admission.PatchResponseFromRaw(before, after).WithWarnings(warnings...)
}

func deny(err error) admission.Response {
	response := admission.Errored(http.StatusBadRequest, err)
	response.Result.Reason = metav1.StatusReasonBadRequest
	return response
}

// decode returns an object, and its pods' request annotations. What can't be read is left to the API server and the node.
func decode(raw []byte) (*manifest.Object, map[string]string) {
	objects, err := manifest.Parse("", raw)
	if err != nil || len(objects) != 1 || objects[0].Template == nil {
		return nil, nil
	}
	return objects[0], annotationsOf(objects[0])
}

func annotationsOf(object *manifest.Object) map[string]string {
	annotations := map[string]string{}
	for _, a := range object.Template.Annotations {
		annotations[a.Key] = a.Value
	}
	return request.Filter(annotations)
}
