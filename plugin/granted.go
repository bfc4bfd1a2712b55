package plugin

import (
	"errors"
	"maps"
	"os"
	"slices"
	"sync"

	nri "github.com/containerd/nri/pkg/api"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/request"
)

// grantedPods mirrors the runtime's granted containers for one connection, for an mpsd that has lost its ledger.
//
// Connecting again would give the same list, but containerd holds up every pod until it has
// synchronized a plugin, and that waits for each stop and start that is under way.
type grantedPods struct {
	mu        sync.Mutex
	bySandbox map[string]grantedPod
}

type grantedPod struct {
	holder      api.Holder
	sandbox     string
	process     process
	annotations map[string]string
	containers  []grantedContainer
}

type grantedContainer struct {
	id, name string
	gpus     []string
	// spec has its grant's variables and mounts.
	spec    edits.Container
	process process
}

// process is whatever had a pid at some time. Noting one reads nothing from /proc, which can block.
type process struct {
	pid  int
	seen uint64
}

func processNow(pid int) process { return process{pid, proc.Now()} }

// livePID is 0 for a process that has ended or is yet to start, so that a reused pid is not passed on.
func (p process) livePID() int {
	if info, err := proc.Lookup(p.pid); errors.Is(err, os.ErrProcessDone) || info.Start > p.seen {
		return 0
	}
	return p.pid
}

func (p process) alive() bool { return p.livePID() != 0 }

// put adds or updates a container. Of a name's runs that have ended, the latest is enough to know its GPUs.
func (g *grantedPods) put(pod *nri.PodSandbox, container *nri.Container, gpus []string, granted edits.Container) {
	spec := edits.Container{Env: granted.Env, Mounts: granted.Mounts, UID: uidOf(container)}
	added := grantedContainer{container.GetId(), container.GetName(), gpus, spec, processNow(pidOf(container))}
	g.mu.Lock()
	defer g.mu.Unlock()
	known, ok := g.bySandbox[pod.GetId()]
	if !ok {
		known = grantedPod{holder: holderOf(pod), sandbox: pod.GetId(), annotations: request.Filter(pod.GetAnnotations())}
		known.process = processNow(int(pod.GetPid()))
	}
	known.containers = append(slices.DeleteFunc(slices.Clone(known.containers), func(old grantedContainer) bool {
		return old.id == added.id || old.name == added.name && !old.process.alive()
	}), added)
	if g.bySandbox == nil {
		g.bySandbox = map[string]grantedPod{}
	}
	g.bySandbox[pod.GetId()] = known
}

func (g *grantedPods) has(sandbox string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	_, ok := g.bySandbox[sandbox]
	return ok
}

func (g *grantedPods) forget(sandbox string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.bySandbox, sandbox)
}

// live returns the pods of which anything still runs, and forgets the rest.
func (g *grantedPods) live() []grantedPod {
	g.mu.Lock()
	pods := slices.Collect(maps.Values(g.bySandbox))
	g.mu.Unlock()
	var live []grantedPod
	for _, pod := range pods {
		if pod.process.alive() || slices.ContainsFunc(pod.containers, func(c grantedContainer) bool { return c.process.alive() }) {
			live = append(live, pod)
		} else {
			g.forget(pod.sandbox)
		}
	}
	return live
}

func (p grantedPod) request() api.RestoreRequest {
	sandbox := api.Sandbox{ID: p.sandbox, PID: p.process.livePID()}
	req := api.RestoreRequest{Holder: p.holder, Sandbox: sandbox, Annotations: p.annotations}
	for _, c := range p.containers {
		req.Containers = append(req.Containers, api.Container{
			ID: c.id, Name: c.name, PID: c.process.livePID(), GPUs: c.gpus, Spec: c.spec,
		})
	}
	return req
}
