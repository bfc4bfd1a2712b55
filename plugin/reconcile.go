package plugin

import (
	"context"
	"time"

	nri "github.com/containerd/nri/pkg/api"
	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/refusal"
)

// restoreTimeout bounds one pod's restoring. No other pod waits behind it.
const restoreTimeout = 5 * time.Second

// noteGrant mirrors a container that has its pod's gate.
func (h *handler) noteGrant(pod *nri.PodSandbox, container *nri.Container) {
	if gate, granted := gateOf(container); granted && gate.Holder == holderOf(pod).Key() {
		h.granted.put(pod, container, gate.GPUs, describe(container))
	}
}

// reconcile tells mpsd of every granted container. No answer is a reason to stop one.
func (h *handler) reconcile(ctx context.Context) error {
	for _, pod := range h.granted.live() {
		bounded, cancel := context.WithTimeout(ctx, restoreTimeout)
		err := h.client.Restore(bounded, pod.request())
		cancel()
		if err != nil && refusal.From(err).Reason == refusal.NotReady {
			return err
		} else if err != nil {
			h.log.WithFields(logrus.Fields{"namespace": pod.holder.Namespace, "pod": pod.holder.Name}).WithError(err).
				Warn("mpsd won't take back a pod that it granted, which is left running; run the same version of every part")
		}
	}
	return nil
}
