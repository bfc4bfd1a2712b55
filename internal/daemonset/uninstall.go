package daemonset

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"slices"
	"strings"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/text"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	requestKey = "drainUntil"
	// removalAllowance is how long Helm and kubelet get to stop the pods, after the hook.
	removalAllowance = 15 * time.Minute
)

// Release is the name of the chart's DaemonSet. The hook and the agents talk through two config
// maps named after it, so that no node can ask for a drain, and the hook can't enter a node.
type Release string

func (r Release) requestMap() string { return string(r) + "-uninstall" }
func (r Release) reportMap() string  { return string(r) + "-uninstall-reports" }

// uninstallRequest is the time until which the nodes are to stay drained, so a hook that is killed leaves none drained for good.
type uninstallRequest string

func (r uninstallRequest) stands(now time.Time) bool {
	until, err := time.Parse(time.RFC3339Nano, string(r))
	return err == nil && now.Before(until)
}

// report is an agent's answer to a request, under its pod's name.
type report struct {
	Request uninstallRequest `json:"request"`
	// WaitingFor is empty once mpsd has let go of the driver.
	WaitingFor string `json:"waitingFor,omitempty"`
}

func (r report) encode() string {
	data, _ := json.Marshal(r) // Strings always encode.
	return string(data)
}

// Uninstall has every node drained, and waits until they have all let go. If that takes
// longer than timeout, it has them take shares again, and says what they were waiting for.
func Uninstall(ctx context.Context, release Release, timeout time.Duration, claims bool, out io.Writer) error {
	c, err := inCluster()
	if err != nil {
		return err
	}
	request := uninstallRequest(time.Now().Add(timeout + removalAllowance).UTC().Format(time.RFC3339Nano))
	if err := c.set(ctx, release.requestMap(), requestKey, string(request)); err != nil {
		return fmt.Errorf("ask the nodes to drain: %w", err)
	}
	waiting, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var left []string
	for wait.Sleep(waiting, lookInterval) {
		latest, err := c.undrained(ctx, release, request)
		if claims && err == nil && len(latest) == 0 {
			latest, err = c.claimed(ctx)
		}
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
	if err := c.set(context.WithoutCancel(ctx), release.requestMap(), requestKey, ""); err != nil {
		outcome = fmt.Sprintf("The nodes stay drained until %s (%v).", request, err)
	}
	return fmt.Errorf("not uninstalled, as after %s:\n  %s\n%s End what holds the shares, and run `helm uninstall` again; --no-hooks skips the drain",
		timeout, strings.Join(left, "\n  "), outcome)
}

// claimed has a line for each of the first few pods that have a claim. Even if it has no share, kubelet can't end one without mpshare-dra.
func (c *cluster) claimed(ctx context.Context) (lines []string, err error) {
	query := url.Values{"labelSelector": {api.ModeLabel + "=" + api.ModeDRA}, "fieldSelector": {api.UnfinishedPods}, "limit": {"10"}}
	pods, err := c.get(ctx, "/api/v1/pods?"+query.Encode())
	for _, pod := range pods.Items {
		lines = append(lines, fmt.Sprintf("pod %q has a claim, which only mpshare can release", pod.Metadata.Namespace+"/"+pod.Metadata.Name))
	}
	return lines, err
}

// undrained has a line for each node that has yet to let go.
func (c *cluster) undrained(ctx context.Context, release Release, request uninstallRequest) ([]string, error) {
	daemonSet, err := c.get(ctx, "/apis/apps/v1/namespaces/"+c.namespace+"/daemonsets/"+string(release))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var selector []string
	for label, value := range daemonSet.Spec.Selector.MatchLabels {
		selector = append(selector, label+"="+value)
	}
	pods, err := c.get(ctx, c.path("pods")+"?labelSelector="+url.QueryEscape(strings.Join(selector, ",")))
	if err != nil {
		return nil, err
	}
	reports, err := c.get(ctx, c.path("configmaps/"+release.reportMap()))
	return waits(request, daemonSet.Status.DesiredNumberScheduled, pods.Items, reports.Data), err
}

func waits(request uninstallRequest, nodes int, pods []object, reports map[string]string) (lines []string) {
	for _, pod := range pods {
		var answer report
		if json.Unmarshal([]byte(reports[pod.Metadata.Name]), &answer) != nil || answer.Request != request {
			lines = append(lines, fmt.Sprintf("pod %q, on node %q, has not answered", pod.Metadata.Name, pod.Spec.NodeName))
		} else if answer.WaitingFor != "" {
			lines = append(lines, fmt.Sprintf("node %q is waiting for %s", pod.Spec.NodeName, text.Clean(answer.WaitingFor)))
		}
	}
	if len(pods) < nodes {
		lines = append(lines, fmt.Sprintf("the DaemonSet has a pod on %d of its %d nodes", len(pods), nodes))
	}
	return lines
}
