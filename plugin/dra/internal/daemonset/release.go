package daemonset

import (
	"context"
	"encoding/json"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
)

const (
	callTimeout = 10 * time.Second
	requestKey  = "drainUntil"
)

// Release is the chart's DaemonSet. The uninstall hook and the agents talk through two config
// maps named after it, so that no node can ask for a drain, and the hook can't enter a node.
type Release struct {
	Client          kubernetes.Interface
	Namespace, Name string
}

func (r Release) requestMap() string { return r.Name + "-uninstall" }
func (r Release) reportMap() string  { return r.Name + "-uninstall-reports" }

// setKey writes one key of a config map, and leaves the others alone.
func (r Release) setKey(ctx context.Context, configMap, key, value string) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	patch, _ := json.Marshal(map[string]map[string]string{"data": {key: value}}) // Strings always encode.
	_, err := r.Client.CoreV1().ConfigMaps(r.Namespace).Patch(ctx, configMap, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// uninstallRequest is the time until which the nodes are to stay drained, so a hook that is killed leaves none drained for good.
type uninstallRequest string

func (r uninstallRequest) active(now time.Time) bool {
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
