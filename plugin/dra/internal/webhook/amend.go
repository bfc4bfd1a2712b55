package webhook

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/dra/claim"
	"mpshare.dev/mpshare/internal/dra/inventory"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
)

const (
	requiredPlugins = "required-plugins.noderesource.dev"
	nriPlugin       = "mpshare"
)

// amend makes a well-formed pod one that the scheduler counts. The pod may be a copy of one that was amended before.
func (w *webhook) amend(ctx context.Context, pod *corev1.Pod, dryRun bool) (warnings []string, err error) {
	asked, err := request.ParsePod(pod.Annotations)
	if err != nil {
		return nil, err
	}
	if len(pod.Spec.Containers) == 0 {
		return nil, refusal.New(refusal.InvalidRequest, "the pod asks for a share but has only init containers")
	}
	if err := requirePlugin(pod); err != nil {
		return nil, err
	}
	delete(pod.Labels, api.ModeLabel)
	for name := range inventory.Resources(booking.Load{}) {
		delete(pod.Spec.Containers[0].Resources.Limits, name)
		delete(pod.Spec.Containers[0].Resources.Requests, name)
	}
	pod.Spec.ResourceClaims = slices.DeleteFunc(pod.Spec.ResourceClaims, func(c corev1.PodResourceClaim) bool { return c.Name == claim.Name })
	switch {
	case pod.Spec.NodeName != "":
		return []string{"mpshare: nodeName bypasses the scheduler, so only the node checks this share; a nodeSelector doesn't"}, nil
	case w.Mode == kube.Totals:
		w.addTotals(pod, asked)
	case !claim.Fits(asked):
		return []string{fmt.Sprintf("mpshare: a ResourceClaim holds %d GPUs and these shares come to more, so only the node checks them", claim.MaxGPUs)}, nil
	default:
		pod.Spec.ResourceClaims = append(pod.Spec.ResourceClaims,
			corev1.PodResourceClaim{Name: claim.Name, ResourceClaimTemplateName: new(claim.TemplateName(pod.Annotations))})
		// tendTemplates would make it too, or say why not, but a pod that has to wait for it backs off.
		if template, err := claim.Template(pod.Annotations, w.cluster.nodes(), w.config); err == nil && !dryRun {
			w.warn(ctx, w.putTemplate(ctx, pod.Namespace, template))
		}
	}
	metav1.SetMetaDataLabel(&pod.ObjectMeta, api.ModeLabel, string(w.Mode))
	return nil, nil
}

// requirePlugin has containerd hold the pod's containers back while the NRI plugin is away.
func requirePlugin(pod *corev1.Pod) error {
	var plugins []string
	if err := yaml.Unmarshal([]byte(pod.Annotations[requiredPlugins]), &plugins); err != nil {
		return refusal.New(refusal.InvalidRequest, `%s is not a list; write it like '["%s"]', or drop it`, requiredPlugins, nriPlugin)
	}
	if slices.Contains(plugins, nriPlugin) {
		return nil
	}
	list, err := json.Marshal(append(plugins, nriPlugin))
	pod.Annotations[requiredPlugins] = string(list)
	return err
}
