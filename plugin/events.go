package plugin

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	nri "github.com/containerd/nri/pkg/api"
	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
)

// callTimeout is well inside NRI's 2 seconds, after which the container would start without its edits.
const callTimeout = 500 * time.Millisecond

// handler answers one connection's events.
type handler struct {
	client   *api.Client
	skip     *skipList
	reporter *reporter
	log      logrus.FieldLogger
	granted  grantedPods
	breaker  *breaker
	// ctx ends with the connection.
	ctx        context.Context //nolint:containedctx // The stub's own contexts end with each event.
	runtime    api.Runtime
	runtimePID int
	connected  atomic.Bool
}

// Configure learns which runtime this is. Zero subscribes to each event that has a method.
func (h *handler) Configure(_ context.Context, _, runtime, version string) (nri.EventMask, error) {
	h.runtime = api.Runtime{Name: runtime, Version: version}
	return 0, nil
}

// Synchronize leaves mpsd for later, as every pod on the node waits for it.
func (h *handler) Synchronize(_ context.Context, pods []*nri.PodSandbox, containers []*nri.Container) ([]*nri.ContainerUpdate, error) {
	h.connected.Store(true)
	h.log.WithField("runtime", h.runtime.Name+" "+h.runtime.Version).Info("connected")
	byID := map[string]*nri.PodSandbox{}
	for _, pod := range pods {
		byID[pod.GetId()] = pod
	}
	if slices.ContainsFunc(containers, hasGate) {
		h.skip.notePredecessor()
	}
	for _, container := range containers { // First, as whether a pod has a grant bears on its other containers.
		h.noteGrant(byID[container.GetPodSandboxId()], container)
	}
	for _, container := range slices.DeleteFunc(slices.Clone(containers), hasGate) {
		_ = h.inspect(byID[container.GetPodSandboxId()], container) // It is in the container's log, and ours.
	}
	go h.maintainSession(h.ctx)
	if slices.ContainsFunc(pods, func(pod *nri.PodSandbox) bool { return request.Filter(pod.GetAnnotations()) != nil }) {
		go h.reportExited(h.ctx)
	}
	return nil, nil
}

// CreateContainer returns the grant of a container that asks for a share, or refuses it.
func (h *handler) CreateContainer(
	ctx context.Context, pod *nri.PodSandbox, container *nri.Container,
) (*nri.ContainerAdjustment, []*nri.ContainerUpdate, error) {
	annotations := request.Filter(pod.GetAnnotations())
	if annotations == nil || !request.Asks(annotations, container.GetName(), h.skip.current()) {
		return nil, nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := h.precheck(ctx, pod); err != nil {
		refused := refusal.From(err)
		h.logFor(holderOf(pod), container.GetName()).WithField("reason", refused.Reason).WithField("detail", refused.Detail).Warn("refused")
		return nil, nil, err
	}
	grant, err := h.client.Book(ctx, api.BookRequest{
		Holder: holderOf(pod), Sandbox: sandboxOf(pod), Annotations: annotations,
		Container: container.GetName(), Spec: describe(container), Claimed: pod.GetLabels()[api.ModeLabel] == api.ModeDRA,
		Counted: pod.GetLabels()[api.ModeLabel] != "",
	})
	if err != nil || grant == nil {
		h.breaker.observe(err)
		return nil, nil, err
	}
	h.granted.put(pod, container, grant.GPUs, grant.Spec())
	return adjustment(grant, container), nil, nil
}

// precheck refuses what needs no answer from mpsd.
func (h *handler) precheck(ctx context.Context, pod *nri.PodSandbox) error {
	err := h.runtime.Check()
	if err == nil {
		err = h.breaker.check(ctx)
	}
	if err == nil || h.granted.has(pod.GetId()) {
		return err
	}
	_, malformed := request.ParsePod(pod.GetAnnotations())
	return cmp.Or(malformed, err) // Waiting won't cure a malformed request, so that comes first.
}

// StartContainer learns a granted container's pid, and catches one that was created while the plugin was away.
func (h *handler) StartContainer(_ context.Context, pod *nri.PodSandbox, container *nri.Container) error {
	if hasGate(container) {
		h.noteGrant(pod, container)
		return nil
	}
	return h.inspect(pod, container)
}

// StopPodSandbox frees a pod's shares. It never fails, as mpsd also watches the sandbox's process.
func (h *handler) StopPodSandbox(ctx context.Context, pod *nri.PodSandbox) error {
	if request.Filter(pod.GetAnnotations()) == nil {
		return nil
	}
	h.granted.forget(pod.GetId())
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if h.breaker.check(ctx) == nil {
		h.breaker.observe(h.client.Release(ctx, api.ReleaseRequest{Holder: holderOf(pod), Sandbox: sandboxOf(pod)}))
	}
	return nil
}

func (h *handler) logFor(pod api.Holder, container string) *logrus.Entry {
	return h.log.WithFields(logrus.Fields{"namespace": pod.Namespace, "pod": pod.Name, "container": container})
}
