package daemonset

import "strings"

// The GPU Operator's labels. Its upgrade controller keeps the state. Its driver manager and
// MIG manager add "paused-for-…" to the values of those that say what is deployed.
const (
	upgradeStateLabel = "nvidia.com/gpu-driver-upgrade-state"
	deployLabelPrefix = "nvidia.com/gpu.deploy."
)

// What a node is drained for.
const (
	forUninstall = "helm uninstall"
	forUpgrade   = "the GPU Operator's driver upgrade"
	forChange    = "the GPU Operator's change to the GPUs"
)

// need is what the cluster needs of a node. The zero value is nothing.
type need struct {
	drainFor string
	// evicting means that the Operator has gone on to end the pods that it knows to use a GPU.
	evicting bool
	// failed means that the upgrade is stuck. The driver's pod keeps trying, and the upgrade ends once that succeeds.
	failed bool
}

func operatorNeed(labels map[string]string) (n need) {
	for label, value := range labels {
		switch {
		case !strings.HasPrefix(label, deployLabelPrefix):
		case strings.Contains(value, "paused-for-driver-upgrade"):
			return need{drainFor: forUpgrade, evicting: true}
		case strings.Contains(value, "paused-for-"):
			n.drainFor = forChange
		}
	}
	// upgrade-required is not among these: every node gets it at once, and waits there for its turn.
	switch labels[upgradeStateLabel] {
	case "pod-deletion-required", "drain-required", "pod-restart-required":
		return need{drainFor: forUpgrade, evicting: true}
	case "cordon-required", "wait-for-jobs-required", "node-maintenance-required", "post-maintenance-required", "validation-required":
		return need{drainFor: forUpgrade}
	case "upgrade-failed":
		return need{drainFor: forUpgrade, failed: true}
	}
	return n
}
