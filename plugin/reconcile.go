package plugin

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	nri "github.com/containerd/nri/pkg/api"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
)

// restoreTimeout bounds one pod's restoring. No other pod waits behind it.
const restoreTimeout = 5 * time.Second

var errNoGrant = refusal.New(refusal.NotReady,
	"this container asks for a share but has none, so it is stopped: "+
		"it was created while mpshare's NRI plugin was away, or as a skipped sidecar; a restart gets one, "+
		`and the annotation required-plugins.noderesource.dev: '["mpshare"]' makes a pod wait for the plugin`)

// inspect records a granted container that the runtime has. It kills one that asks for a share and
// was never given one, and returns why. It needs no mpsd, which may be down too.
func (h *handler) inspect(pod *nri.PodSandbox, container *nri.Container) error {
	if request.Filter(pod.GetAnnotations()) == nil {
		return nil
	}
	gate, granted := gateOf(container)
	if granted && gate.Holder == holderOf(pod).Key() {
		h.granted.put(pod, container, gate.GPUs)
	}
	if granted || !request.Asks(pod.GetAnnotations(), container.GetName(), h.skip.neverKilled()) {
		return nil
	}
	// The error alone is not enough: older containerds log it, and start the container.
	kill(h.logFor(holderOf(pod), container.GetName()), container.GetId(), identify(pidOf(container)), errNoGrant)
	return errNoGrant
}

// reconcile tells mpsd of every granted container, and kills those that it no longer accepts.
func (h *handler) reconcile(ctx context.Context) error {
	for _, pod := range h.granted.live() {
		bounded, cancel := context.WithTimeout(ctx, restoreTimeout)
		err := h.client.Restore(bounded, pod.request())
		cancel()
		if err == nil {
			continue
		} else if refusal.From(err).Reason == refusal.NotReady {
			return err
		}
		reason := fmt.Errorf("%w (found when a lost ledger was rebuilt, so this container is stopped)", err)
		for _, c := range pod.containers {
			kill(h.logFor(pod.holder, c.name), c.id, c.process, reason)
		}
		h.granted.forget(pod.sandbox)
	}
	return nil
}

// kill signals a container, as NRI has no way to ask for its end, and puts the reason in its log.
func kill(log logrus.FieldLogger, id string, first proc.ID, reason error) {
	if !first.Alive() {
		return
	}
	err := errors.New("its pid is another process's here")
	// The cgroup's name proves that the pid means here what it did to the runtime.
	if cgroup, _ := proc.Cgroup(first.PID); strings.Contains(cgroup, id) {
		first.WriteStderr(reason.Error())
		err = first.Signal(unix.SIGKILL)
	}
	if err != nil {
		log.WithError(err).Error("can't stop a container that has no share; run the plugin as root in the host's PID namespace")
		return
	}
	log.Warn(reason.Error())
}
