// Package shares follows each share through its life: booked for a holder,
// taken by containers that pass the gate, and freed when the holder and its
// containers have ended. A booking is in the ledger before it is answered.
// Booking works from memory: it waits for neither NVML nor MPS.
package shares

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// unclaimedFor is how long a booking lasts without a process. Its gate comes within seconds.
const unclaimedFor = 2 * time.Minute

// Store keeps holders' records. A ledger.Ledger is one.
type Store interface {
	Holders() ([]ledger.Holder, error)
	Save(ledger.Holder) error
	Remove(key string) error
}

// Hardware is the node's GPUs. A fleet.Fleet is one.
type Hardware interface {
	View() *fleet.View
	Recheck()
}

// Specs writes edits as CDI specs. A cdispec.Dir is one.
type Specs interface {
	Share(holder string, edits cdi.ContainerEdits) (device string, fresh bool, err error)
	RemoveShares(keep func(holder string) bool) error
}

// Options are what a Registry works with.
type Options struct {
	Config   config.Config
	Store    Store
	Hardware Hardware
	Specs    Specs
	// Socket and GateProgram go into each container's gate.
	Socket, GateProgram string
	Log                 logrus.FieldLogger
}

// Registry is the node's shares.
type Registry struct {
	Options
	// life ends the watches on processes.
	life context.Context //nolint:containedctx // Watches outlast the calls that begin them.

	// mu guards the rest.
	mu sync.Mutex
	// holders' records are replaced and never changed in place, so a copy of one can be kept.
	holders map[string]ledger.Holder
	// booked and namespaces are sums over holders, kept so that admission costs the same on a full node.
	booked     map[string]booking.Load
	namespaces map[string]size.MiB
	outsiders  []Outsider
	// rebuildUntil holds back new shares while the runtime may know of some that the ledger has lost.
	rebuildUntil time.Time
}

// Open reads the ledger, and frees what has ended since it was written. It watches processes until ctx ends.
func Open(ctx context.Context, options Options) (*Registry, error) {
	r := &Registry{
		Options: options, life: ctx,
		holders: map[string]ledger.Holder{}, booked: map[string]booking.Load{}, namespaces: map[string]size.MiB{},
	}
	holders, err := r.Store.Holders()
	if errors.Is(err, ledger.ErrNewer) {
		return nil, err
	} else if err != nil {
		r.Log.WithError(err).Warn("part of the ledger is damaged, and will be rebuilt from what the runtime has")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, h := range holders {
		r.putLocked(h)
	}
	r.sweepLocked()
	return r, nil
}

// Holders returns every holder's record.
func (r *Registry) Holders() []ledger.Holder {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.holders))
}

// InUse reports whether a share is, or may be, booked on any of these GPUs.
func (r *Registry) InUse(uuids []string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.rebuildingLocked() || slices.ContainsFunc(uuids, func(uuid string) bool { return r.booked[uuid].Shares > 0 })
}

// Booked reports whether a share is known to be booked on a GPU.
func (r *Registry) Booked(uuid string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.booked[uuid].Shares > 0
}

// Oldest says when the oldest holder began, or else the time now, and whether there may be one.
func (r *Registry) Oldest() (since time.Time, held bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.rebuildingLocked() {
		return time.Time{}, true
	}
	var age time.Duration
	for _, h := range r.holders {
		age = max(age, time.Since(h.BookedAt))
		for _, id := range processesOf(h) { // A restored holder is older than its record.
			age = max(age, id.Age())
		}
	}
	const slack = time.Second // Files' times come from a coarser clock.
	return time.Now().Add(-age - slack), len(r.holders) > 0
}

// Placement returns a view's GPUs as a new share would find them.
func (r *Registry) Placement(view *fleet.View) []booking.GPU {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.placementLocked(view, api.KindPod)
}

func (r *Registry) placementLocked(view *fleet.View, kind api.Kind) []booking.GPU {
	gpus := make([]booking.GPU, len(view.GPUs))
	for i, g := range view.GPUs {
		gpus[i] = g.GPU
		if g.Closed == nil && g.Unusable == "" {
			gpus[i].Closed = obstacle(g, kind)
		}
		gpus[i].Booked, gpus[i].Foreign = r.booked[g.UUID], r.foreignLocked(g.UUID)
	}
	return gpus
}

// putLocked adds or replaces a record in memory, and watches the processes that are new in it.
func (r *Registry) putLocked(h ledger.Holder) {
	key := h.Key()
	before := r.holders[key]
	r.countLocked(before, -1)
	r.countLocked(h, +1)
	r.holders[key] = h
	for _, id := range processesOf(h) {
		if !slices.Contains(processesOf(before), id) {
			go func() {
				if id.Wait(r.life) {
					r.settle(key)
				}
			}()
		}
	}
	if len(processesOf(h)) == 0 && h.Claim == "" {
		time.AfterFunc(time.Until(h.BookedAt.Add(unclaimedFor))+time.Second, func() { r.settle(key) })
	}
}

func processesOf(h ledger.Holder) []proc.ID {
	var ids []proc.ID
	if h.Process.PID != 0 {
		ids = append(ids, h.Process)
	}
	for _, c := range h.Containers {
		ids = append(ids, c.Process)
	}
	return ids
}

func (r *Registry) countLocked(h ledger.Holder, sign int) {
	for _, share := range h.Shares {
		for _, slice := range share.Slices {
			load := r.booked[slice.UUID]
			load.Memory += size.MiB(sign) * slice.Memory
			load.Compute += sign * share.Compute
			load.Shares += sign
			r.booked[slice.UUID] = load
		}
		if h.Kind.InKubernetes() {
			if r.namespaces[h.Namespace] += size.MiB(sign) * share.Memory(); r.namespaces[h.Namespace] == 0 {
				delete(r.namespaces, h.Namespace)
			}
		}
	}
}

// amendLocked changes a record that is already booked. A ledger that can't be written must not harm its holder.
func (r *Registry) amendLocked(h ledger.Holder) {
	r.putLocked(h)
	if err := r.Store.Save(h); err != nil {
		r.logFor(h.Holder).WithError(err).Warn("can't update the ledger")
	}
}

func (r *Registry) logFor(h api.Holder) *logrus.Entry { return LogFor(r.Log, h) }

// LogFor names a holder in a log line.
func LogFor(log logrus.FieldLogger, h api.Holder) *logrus.Entry {
	if h.Kind == api.KindPod {
		return log.WithFields(logrus.Fields{"namespace": h.Namespace, "pod": h.Name})
	}
	entry := log.WithFields(logrus.Fields{"kind": h.Kind, "name": h.Name})
	if h.Namespace != "" {
		return entry.WithField("namespace", h.Namespace)
	}
	return entry
}
