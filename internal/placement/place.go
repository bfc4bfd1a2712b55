package placement

import (
	"math"
	"slices"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
)

const noCap size.MiB = math.MaxInt64

// Ask is a pod that wants its shares.
type Ask struct {
	Pod       request.Pod
	Namespace string
	// Capped is set where the config's namespace rules apply, which is in Kubernetes.
	Capped bool
	// NamespaceUsed is what the namespace has booked on this node, summed over GPUs.
	NamespaceUsed size.MiB
	// Container names the pod's share in messages. It may be empty.
	Container string
	// Pinned gives shares, by name, exactly these UUIDs, if their requests allow it.
	Pinned map[string][]string
}

// Place chooses GPUs for all of a pod's shares, or refuses. The shares are in the order of the
// pod's requests. It changes nothing: Book does.
func Place(gpus []booking.GPU, cfg config.Config, ask Ask) ([]booking.Share, error) {
	p := placer{gpus: gpus, cfg: cfg, ask: ask}
	if refused := p.readWants(); refused != nil {
		return nil, refused
	}
	now := p.now()
	picks, result := p.solve(now, searchSteps)
	if result != fits {
		return nil, p.diagnose(now, result)
	}
	shares := make([]booking.Share, len(p.wants))
	for i := range p.wants {
		shares[i] = p.grant(&p.wants[i], picks[i])
	}
	return shares, nil
}

// placer holds one call of Place.
type placer struct {
	gpus  []booking.GPU
	cfg   config.Config
	ask   Ask
	wants []want
	// groups numbers the sets of GPUs that one share may span: a pool's cards, or all MIG devices.
	groups []int
}

// scenario is the node as it is, or as it might be.
type scenario struct {
	// empty takes away every booking, and the memory that other processes hold.
	empty bool
	// reopened lists the reasons for closing a GPU that are overlooked.
	reopened []refusal.Reason
	// allowance is the most memory that the pod may take, summed over GPUs.
	allowance size.MiB
}

func (p *placer) now() scenario {
	now := scenario{allowance: noCap}
	if rules, listed := p.ask.namespaceRules(p.cfg); !listed {
		now.allowance = 0
	} else if rules.Memory != nil {
		now.allowance = max(*rules.Memory-p.ask.NamespaceUsed, 0)
	}
	return now
}

// namespaceRules returns what the config says of the pod's namespace, and whether the namespace may ask at all.
func (a Ask) namespaceRules(cfg config.Config) (rules config.Namespace, listed bool) {
	if !a.Capped || cfg.Namespaces == nil {
		return config.Namespace{}, true
	}
	rules, listed = cfg.Namespaces[a.Namespace]
	return rules, listed
}

// CheckNamespace refuses a pod whose namespace may ask on no node with this config, whatever its GPUs.
func CheckNamespace(ask Ask, cfg config.Config) *refusal.Error {
	if _, listed := ask.namespaceRules(cfg); listed {
		return nil
	}
	return refusal.New(refusal.NotAllowed, "namespace %q may not ask for a share; add it to namespaces in mpshare's config", ask.Namespace)
}

// room returns what each GPU has free in a scenario.
func (p *placer) room(in scenario) []booking.Load {
	room := make([]booking.Load, len(p.gpus))
	for i := range p.gpus {
		g := &p.gpus[i]
		if g.Unusable != "" || (g.Closed != nil && !slices.Contains(in.reopened, g.Closed.Reason)) {
			continue
		}
		free := booking.Load{Memory: g.Usable, Compute: p.cfg.ComputeBudget(), Shares: MaxShares}
		if !in.empty {
			free = free.Minus(g.Booked).Minus(booking.Load{Memory: g.Foreign})
		}
		room[i] = booking.Load{Memory: max(free.Memory, 0), Compute: max(free.Compute, 0), Shares: max(free.Shares, 0)}
	}
	return room
}

func (p *placer) grant(w *want, picks []int) booking.Share {
	share := booking.Share{Name: w.Name, Compute: w.Compute, LowPriority: w.LowPriority}
	var gpus []node.GPU
	for _, i := range slices.Sorted(slices.Values(picks)) {
		g := p.gpus[i]
		share.Slices = append(share.Slices, booking.Slice{UUID: g.UUID, Pool: g.Pool, Memory: w.need[i]})
		gpus = append(gpus, g.GPU)
	}
	ceiling := 100
	if w.HasCeiling {
		ceiling = w.Compute
	}
	fitCeiling(&share, gpus, ceiling)
	return share
}
