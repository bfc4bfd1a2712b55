// Package webhook is admission. It refuses malformed requests, and gives a pod what the scheduler counts:
// a claim, or without DRA an extended resource. What happens to the pod afterwards is package controller's.
package webhook

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"mpshare.dev/mpshare/internal/manifest"
	"mpshare.dev/mpshare/internal/plan"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/cluster"
)

// Serve answers the API server until ctx ends.
func Serve(ctx context.Context, c *cluster.Cluster, address string, certificate func() *tls.Certificate) error {
	host, service, err := net.SplitHostPort(address)
	port, errPort := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err := cmp.Or(err, errPort); err != nil {
		return fmt.Errorf("serve the webhook: %w", err)
	}
	server := webhook.NewServer(webhook.Options{Host: host, Port: port, TLSOpts: []func(*tls.Config){func(config *tls.Config) {
		config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate(), nil }
	}}})
	server.Register("/admit", &admission.Webhook{Handler: handler{c}})
	server.Register("/readyz", http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	return server.Start(ctx)
}

type handler struct{ *cluster.Cluster }

// Handle checks a pod or a workload, and mutates a new pod.
func (h handler) Handle(ctx context.Context, req admission.Request) admission.Response {
	object, annotations := decode(req.Object.Raw)
	isPod := req.Kind.Kind == "Pod"
	if req.Operation == admissionv1.Update {
		// An object that was malformed before the webhook came can still be scaled and deleted.
		if _, before := decode(req.OldObject.Raw); maps.Equal(before, annotations) {
			return admission.Allowed("")
		} else if isPod {
			return deny(refusal.New(refusal.InvalidRequest, "a pod's share can't be changed once it is counted; create the pod again"))
		}
	}
	if len(annotations) == 0 {
		return admission.Allowed("")
	}
	asked, warnings, err := h.validate(req.Namespace, object)
	switch {
	case err != nil:
		return deny(err).WithWarnings(warnings...)
	case asked == nil || !isPod:
		return admission.Allowed("").WithWarnings(warnings...)
	}
	response := h.patch(ctx, req, *asked)
	response.Warnings = append(warnings, response.Warnings...)
	return response
}

// validate runs plan's checks, which are the node's and those that need the pod's list of containers.
// It returns what the object's pods ask for, or nil if none of their containers gets a share.
func (h handler) validate(namespace string, object *manifest.Object) (asked *request.Pod, warnings []string, err error) {
	object.Replicas = 1
	result, where := plan.Admit([]*manifest.Object{object}, h.Config, nil), object.String()+": "
	for _, warning := range result.Warnings {
		warnings = append(warnings, "mpshare: "+strings.TrimPrefix(warning, where))
	}
	if i := slices.IndexFunc(result.Entries, func(e plan.Entry) bool { return e.Refused != nil }); i >= 0 {
		refused := result.Entries[i].Refused
		return nil, warnings, refusal.New(refused.Reason, "%s", strings.TrimPrefix(refused.Detail, where))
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

// patch compares the pod as we decode it before and after, so that it leaves alone the fields that a newer Kubernetes has added.
func (h handler) patch(ctx context.Context, req admission.Request, asked request.Pod) admission.Response {
	var pod corev1.Pod
	if err := json.Unmarshal(req.Object.Raw, &pod); err != nil {
		return deny(err)
	}
	pod.Namespace = req.Namespace
	before, _ := json.Marshal(pod) // A pod always encodes.
	warnings, err := h.mutate(ctx, &pod, asked, req.DryRun != nil && *req.DryRun)
	if err != nil {
		return deny(err)
	}
	after, _ := json.Marshal(pod)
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
	annotations := map[string]string{}
	for _, a := range objects[0].Template.Annotations {
		annotations[a.Key] = a.Value
	}
	return objects[0], request.Filter(annotations)
}
