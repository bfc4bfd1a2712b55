package plugin

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"strings"
	"time"

	nri "github.com/containerd/nri/pkg/api"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/wait"
)

// startTimeout is the longest that kubelet takes from asking for a container to having started it.
const startTimeout = 2 * time.Minute

// inspectAgainAfter is for a container whose processes can't be read.
const inspectAgainAfter = 250 * time.Millisecond

const waitForPlugin = `the annotation required-plugins.noderesource.dev: '["mpshare"]' makes a pod wait for the plugin`

var errNoGrant = refusal.New(refusal.NotReady,
	"this container asks for a share but has none, so it is stopped: "+
		"it was created while mpshare's NRI plugin was away; a restart gets one, and "+waitForPlugin)

var errOtherProcess = errors.New("its pid is another process's here")

const mayBeSidecar = "this container has no share, and is left running, as it may have been skipped when it was created; " +
	"if it needs a GPU, restart it"

// verdict is why a container has no gate.
type verdict int

const (
	asksNothing verdict = iota
	// inDoubt means that it asks by today's rules, and that those in force when it was created are unknown.
	inDoubt
	missedItsGrant
)

// judge decides on a container with no gate. It was created within startTimeout before a time, and not before its sandbox.
func (h *handler) judge(annotations map[string]string, container string, sandbox, before time.Time) verdict {
	earliest := before.Add(-startTimeout)
	if sandbox.After(earliest) {
		earliest = sandbox
	}
	skipped, complete := h.skip.since(earliest)
	if !request.Asks(annotations, container, skipped) {
		return asksNothing
	}
	if !complete {
		skipped = []string{"*"}
	}
	// A later release may have known what another key means, and let the container through.
	known := maps.Clone(annotations)
	maps.DeleteFunc(known, func(annotation, _ string) bool { return !request.IsKey(annotation) })
	if !request.Asks(known, container, skipped) {
		return inDoubt
	}
	return missedItsGrant
}

// inspect kills a container with no gate that should have had a share, and returns why. It needs no mpsd, which may be down too.
// While /proc doesn't answer it goes on in the background, until the next connection takes over.
func (h *handler) inspect(pod *nri.PodSandbox, container *nri.Container) error {
	found, err := h.inspectOnce(pod, container)
	if err != nil {
		h.logFor(holderOf(pod), container.GetName()).WithError(err).Warn("can't read a container that has no share; trying again")
		go func() {
			for err != nil && wait.Sleep(h.ctx, inspectAgainAfter) {
				_, err = h.inspectOnce(pod, container)
			}
		}()
	}
	if found == missedItsGrant {
		return errNoGrant
	}
	return nil
}

// inspectOnce returns an error if it couldn't read a process. Its verdict then errs on the container's side.
func (h *handler) inspectOnce(pod *nri.PodSandbox, container *nri.Container) (verdict, error) {
	annotations := request.Filter(pod.GetAnnotations())
	if annotations == nil { // Also if containerd has lost track of the sandbox, whose containers kubelet then stops.
		return asksNothing, nil
	}
	first, errFirst := identify(pidOf(container))
	sandbox, errSandbox := identify(int(pod.GetPid()))
	unreadable := cmp.Or(errFirst, errSandbox)
	created := time.Unix(0, container.GetCreatedAt())
	if container.GetCreatedAt() == 0 { // An older containerd doesn't say.
		created = startOf(first)
	}
	report := func(message string) {
		if pidOf(container) != 0 { // Otherwise it is inspected again if it starts.
			h.reporter.add(holderOf(pod), container.GetName(), container.GetId(), message)
		}
	}
	found := h.judge(annotations, container.GetName(), startOf(sandbox), created)
	switch found {
	case asksNothing:
	case inDoubt:
		if unreadable == nil && !h.granted.has(pod.GetId()) { // Beside a granted container, it is all but certainly a sidecar.
			report(mayBeSidecar)
		}
	case missedItsGrant:
		// The error alone is not enough: older containerds log it, and start the container.
		unreadable = errFirst
		if err := kill(h.logFor(holderOf(pod), container.GetName()), container.GetId(), first, errNoGrant); err != nil && first.Alive() {
			unreadable = err
		}
		if unreadable == nil {
			report(errNoGrant.Detail)
		}
	}
	return found, unreadable
}

// identify returns the zero ID for a process that has ended or is yet to start, and an error if it can't tell.
func identify(pid int) (proc.ID, error) {
	info, err := proc.Lookup(pid)
	if errors.Is(err, os.ErrProcessDone) {
		err = nil
	}
	return info.ID, err
}

// startOf is the time of the boot for no process. It errs early, as an age is in whole clock ticks.
func startOf(process proc.ID) time.Time {
	const tick = 10 * time.Millisecond
	return time.Now().Add(-process.Age() - tick)
}

// kill signals a container, as NRI has no way to ask for its end, and puts the reason in its log.
// It returns an error only if another try may work.
func kill(log logrus.FieldLogger, id string, first proc.ID, reason error) error {
	if !first.Alive() {
		return nil
	}
	cgroup, err := proc.Cgroup(first.PID)
	if err != nil {
		return err
	}
	// The cgroup's name proves that the pid means here what it did to the runtime.
	err = errOtherProcess
	if strings.Contains(cgroup, id) {
		first.WriteStderr(reason.Error())
		err = first.Signal(unix.SIGKILL)
	}
	switch {
	case errors.Is(err, errOtherProcess), errors.Is(err, os.ErrPermission):
		log.WithError(err).Error("can't stop a container that has no share; run the plugin as root in the host's PID namespace")
		return nil
	case err == nil:
		log.Warn(reason.Error())
	}
	return err
}
