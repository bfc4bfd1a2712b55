package daemonset

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/text"
	"mpshare.dev/mpshare/internal/wait"
)

// removalAllowance is how long Helm and kubelet get to stop the pods, after the hook.
const removalAllowance = 15 * time.Minute

// Uninstall has every node drained, and waits until they have all let go. If that takes
// longer than timeout, it has them take shares again, and says what they were waiting for.
func (r Release) Uninstall(ctx context.Context, timeout time.Duration, claims bool, out io.Writer) error {
	request := uninstallRequest(time.Now().Add(timeout + removalAllowance).UTC().Format(time.RFC3339Nano))
	if err := r.setKey(ctx, r.requestMap(), requestKey, string(request)); err != nil {
		return fmt.Errorf("ask the nodes to drain: %w", err)
	}
	waiting, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var left []string
	for wait.Sleep(waiting, resyncInterval) {
		latest, err := r.blockers(ctx, request, claims)
		if err != nil {
			latest = []string{"the nodes' reports can't be read: " + err.Error()}
		} else if len(latest) == 0 {
			_, _ = fmt.Fprintln(out, "Every node has let go of its GPUs.")
			return nil
		}
		for _, line := range latest {
			if !slices.Contains(left, line) {
				_, _ = fmt.Fprintln(out, line)
			}
		}
		left = latest
	}
	outcome := "The nodes take shares again."
	if err := r.setKey(context.WithoutCancel(ctx), r.requestMap(), requestKey, ""); err != nil {
		outcome = fmt.Sprintf("The nodes stay drained until %s (%v).", request, err)
	}
	return fmt.Errorf("not uninstalled, as after %s:\n  %s\n%s End what holds the shares, and run `helm uninstall` again; "+
		"--no-hooks skips the drain", timeout, strings.Join(left, "\n  "), outcome)
}

// blockers has a line for each node that has yet to let go, or else for the first few pods that have a claim.
// Even if such a pod has no share, kubelet can't end it without mpshare-dra.
func (r Release) blockers(ctx context.Context, request uninstallRequest, claims bool) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	lines, err := r.undrained(ctx, request)
	if err != nil || len(lines) > 0 || !claims {
		return lines, err
	}
	pods, err := r.Client.CoreV1().Pods(metav1.NamespaceAll).List(ctx,
		metav1.ListOptions{LabelSelector: api.ModeLabel + "=" + api.ModeDRA, FieldSelector: api.UnfinishedPods, Limit: 10})
	if err != nil {
		return nil, err
	}
	for _, pod := range pods.Items {
		lines = append(lines, fmt.Sprintf("pod %q has a claim, which only mpshare can release", pod.Namespace+"/"+pod.Name))
	}
	return lines, nil
}

func (r Release) undrained(ctx context.Context, request uninstallRequest) ([]string, error) {
	daemonSet, err := r.Client.AppsV1().DaemonSets(r.Namespace).Get(ctx, r.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	ours := metav1.ListOptions{LabelSelector: metav1.FormatLabelSelector(daemonSet.Spec.Selector)}
	pods, err := r.Client.CoreV1().Pods(r.Namespace).List(ctx, ours)
	if err != nil {
		return nil, err
	}
	reports, err := r.Client.CoreV1().ConfigMaps(r.Namespace).Get(ctx, r.reportMap(), metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	return describeUndrained(request, int(daemonSet.Status.DesiredNumberScheduled), pods.Items, reports.Data), nil
}

func describeUndrained(request uninstallRequest, nodes int, pods []corev1.Pod, reports map[string]string) (lines []string) {
	for _, pod := range pods {
		var answer report
		err := json.Unmarshal([]byte(reports[pod.Name]), &answer)
		if err != nil || answer.Request != request {
			lines = append(lines, fmt.Sprintf("pod %q, on node %q, has not answered", pod.Name, pod.Spec.NodeName))
		} else if answer.WaitingFor != "" {
			lines = append(lines, fmt.Sprintf("node %q is waiting for %s", pod.Spec.NodeName, text.Clean(answer.WaitingFor)))
		}
	}
	if len(pods) < nodes {
		lines = append(lines, fmt.Sprintf("the DaemonSet has a pod on %d of its %d nodes", len(pods), nodes))
	}
	return lines
}
