package shares

import (
	"maps"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// Outsider is what a process holds outside every booking, and that so can't be booked.
type Outsider struct {
	Process proc.ID
	GPU     string
	Memory  size.MiB
	// Client means that it takes one of the GPU's MPS client slots.
	Client bool
	// InShare means that it is a share's second or later client. Its Memory is then 0, as only its slot is not booked.
	InShare bool
	// Inherited means that the process has ended, and others that have its descriptors keep its memory.
	Inherited bool
}

// SetOutsiders takes the watchdog's latest list, unless the ledger is being rebuilt: until then, shares look like outsiders.
func (r *Registry) SetOutsiders(outsiders []Outsider) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.rebuildingLocked() {
		r.outsiders = outsiders
	}
}

// Placement returns a view's GPUs as a new pod would find them.
func (r *Registry) Placement(view *fleet.View) []booking.GPU {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.gpusLocked(view, ledger.Holder{})
}

// holdersWithLocked returns the records as they would be with h committed, in place of its earlier one.
func (r *Registry) holdersWithLocked(h ledger.Holder) map[string]ledger.Holder {
	holders := maps.Clone(r.holders)
	holders[h.Key()] = h
	return holders
}

// gpusLocked returns a view's GPUs as this holder finds them.
func (r *Registry) gpusLocked(view *fleet.View, h ledger.Holder) []booking.GPU {
	booked, foreign := map[string]booking.Load{}, map[string]size.MiB{}
	for _, other := range r.holdersWithLocked(h) {
		for _, share := range other.Shares {
			for _, slice := range share.Slices {
				booked[slice.UUID] = booked[slice.UUID].Plus(booking.Load{Memory: slice.Memory, Compute: share.Compute, Shares: 1})
			}
		}
	}
	extraClients := map[string]int{}
	for _, outsider := range r.outsiders {
		foreign[outsider.GPU] += outsider.Memory
		if outsider.Client {
			extraClients[outsider.GPU]++
		}
	}
	gpus := make([]booking.GPU, len(view.GPUs))
	for i, g := range view.GPUs {
		gpus[i] = g.GPU
		if g.Closed == nil && g.Unusable == "" {
			gpus[i].Closed = startRefusal(g, h.Kind)
		}
		gpus[i].Booked, gpus[i].Foreign = booked[g.UUID], foreign[g.UUID]
		gpus[i].ClientLimit, gpus[i].ExtraClients = placement.ClientLimit(view.Driver), extraClients[g.UUID]
	}
	return gpus
}
