// Package kube is what mpshare-dra's parts have in common in talking to the API server.
package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/version"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
)

// Field selectors.
const (
	OurSlices   = "spec.driver=" + inventory.Driver
	PendingPods = "status.phase=Pending"
)

// Client is a connection to the cluster.
type Client struct {
	*kubernetes.Clientset
	Config *rest.Config
	// Namespace is the context's, or the pod's own.
	Namespace string
}

// Connect finds the cluster as kubectl does, or else uses the pod's own account. Either name may be empty.
func Connect(kubeconfig, context string) (*Client, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: context})
	config, err := loader.ClientConfig()
	namespace, _, errNamespace := loader.Namespace()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("found no cluster; set KUBECONFIG, or give --kubeconfig")
	} else if err := cmp.Or(err, errNamespace); err != nil {
		return nil, fmt.Errorf("find the cluster: %w", err)
	}
	config.UserAgent = "mpshare-dra/" + version.Version
	config.QPS, config.Burst = 100, 200 // Admission waits for some calls.
	clientset, err := kubernetes.NewForConfig(config)
	return &Client{clientset, config, namespace}, err
}

// Mode is how the scheduler learns of shares.
type Mode string

// With DRA it counts each GPU, and with Totals each node. Auto is DRA where the cluster has consumable capacity.
const (
	Auto   Mode = "auto"
	DRA    Mode = api.ModeDRA
	Totals Mode = "totals"
)

func (m *Mode) String() string { return string(*m) }

// Set reads a flag.
func (m *Mode) Set(value string) error {
	*m = Mode(value)
	if !slices.Contains([]Mode{Auto, DRA, Totals}, *m) {
		return fmt.Errorf("use %s, %s or %s", Auto, DRA, Totals)
	}
	return nil
}

// Probe creates an object that uses consumable capacity, and reports whether the API server kept that part.
type Probe func(context.Context, metav1.CreateOptions) (kept bool, err error)

// Resolve settles Auto, and refuses DRA on a cluster that lacks it. A feature gate shows in no API, so it takes a dry run.
func (m Mode) Resolve(ctx context.Context, probe Probe) (Mode, error) {
	if m == Totals {
		return m, nil
	}
	kept, err := probe(ctx, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	switch {
	case err != nil && !apierrors.IsNotFound(err):
		return m, fmt.Errorf("find out whether the cluster has DRA: %w", err)
	case kept:
		return DRA, nil
	case m == DRA:
		return m, fmt.Errorf("the cluster has no consumable capacity; "+
			"it takes Kubernetes 1.36, or 1.34 with the DRAConsumableCapacity feature gate, or use mode %s", Totals)
	}
	return Totals, nil
}

// Type names the flag's value in the help.
func (*Mode) Type() string { return "mode" }
