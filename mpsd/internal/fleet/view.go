package fleet

import (
	"cmp"
	"context"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/mpsd/internal/cdispec"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/mps"
)

// View is the node's hardware at one moment. It is never changed once published.
type View struct {
	// Problem is set if the whole node takes no shares.
	Problem *refusal.Error
	// Fault is the cause of Problem, unless that is a drain or the start.
	Fault *problem.Problem
	// Findings are the problems of the node as a whole that are not the driver's.
	Findings []*problem.Problem
	Shm      Shm
	// Starting is true until the first reconcile.
	Starting   bool
	Drained    bool
	DrainedFor string
	Driver     node.Driver
	// Library is nil while the driver is not open.
	Library *gpu.Library
	GPUs    []GPU
	// Pools are the shared pools.
	Pools []*mps.Pool
	// Servers has the shares' own pools by name, and Stopping those whose shares have been freed.
	Servers    map[string]*mps.Pool
	Stopping   []*mps.Pool
	serversDir string
}

// GPU is one GPU, and what stands between it and a container.
type GPU struct {
	booking.GPU
	// MPS is the pool that has it, if one does.
	MPS Pool
	// CDIName is its name in the spec file CDISpec.
	CDIName, CDISpec string
	Draining         bool
	Exclusive        bool
	// Broken says why no container can start on it, even one whose share is booked.
	Broken *refusal.Error
	// NoCDI says why it has no CDIName.
	NoCDI *refusal.Error
	// NoOwnServer says why it can't have a second MPS server.
	NoOwnServer *refusal.Error
	// Findings has the problems behind Closed and NoCDI, and those that leave it open.
	Findings []*problem.Problem
	// wanted means that it should be in its pool: it takes shares, or has some.
	wanted bool
}

// Pool is what a GPU's users need of its MPS daemon.
type Pool interface {
	Name() string
	Mounts() edits.Pool
	State() mps.State
	Await(ctx context.Context) error
	Serve(ctx context.Context, uid uint32) error
	Terminate(ctx context.Context, client int) error
}

// Find returns the GPU with this UUID.
func (v *View) Find(uuid string) (GPU, bool) {
	i := slices.IndexFunc(v.GPUs, func(g GPU) bool { return g.UUID == uuid })
	if i < 0 {
		return GPU{}, false
	}
	return v.GPUs[i], true
}

// Pooled returns the GPUs that running pools have.
func (v *View) Pooled() (uuids []string) {
	for _, pool := range v.Pools {
		uuids = append(uuids, pool.GPUs...)
	}
	return uuids
}

// Settled reports whether nothing waits for a driver, or for a pool to become empty.
func (v *View) Settled() bool {
	return v.Problem == nil && !slices.ContainsFunc(v.GPUs, func(g GPU) bool { return g.Closed != nil || g.Draining })
}

// Down says why no container can start on the GPU now, or is nil.
func (g GPU) Down() *refusal.Error {
	if g.Broken != nil {
		return g.Broken
	}
	if g.MPS == nil {
		return refusal.New(refusal.NotReady, "MPS is not running on it")
	}
	if err := g.MPS.State().Problem; err != nil {
		return refusal.From(err)
	}
	return nil
}

// closeFor keeps new shares off the GPU. A nil problem leaves it open.
func (g *GPU) closeFor(p *problem.Problem) {
	if p != nil {
		g.Closed, g.Findings = cmp.Or(g.Closed, refusal.From(p)), append(g.Findings, p)
	}
}

func (g *GPU) setCDIName(name cdispec.Name) {
	g.CDIName, g.CDISpec = name.Device, name.Spec
	if name.Missing != nil {
		g.NoCDI, g.Findings = refusal.From(name.Missing), append(g.Findings, name.Missing)
	}
	if name.Stale != nil {
		g.Findings = append(g.Findings, name.Stale)
	}
}
