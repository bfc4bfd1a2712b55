package ledger

import (
	"slices"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/proc"
)

// Holder is the record of one pod, lone container or process.
type Holder struct {
	api.Holder
	Annotations map[string]string `json:"annotations"`
	Shares      []booking.Share   `json:"shares"`
	BookedAt    time.Time         `json:"bookedAt"`
	// Sandbox and Process stand for a pod. Other holders have only their container.
	Sandbox string  `json:"sandbox,omitempty"`
	Process proc.ID `json:"process,omitzero"`
	// Claim is the uid of a ResourceClaim that holds the shares, whatever becomes of the sandbox.
	Claim string `json:"claim,omitempty"`
	// Ended means that the shares are held only until the containers have ended.
	Ended bool `json:"ended,omitempty"`
	// Containers has those that run, and the last of each name that ran.
	Containers []Container `json:"containers,omitempty"`
}

// Container is one that has passed the gate.
type Container struct {
	ID    string `json:"id"`
	Name  string `json:"name"`
	Share string `json:"share"`
	// UID is its user as the host knows it.
	UID     uint32  `json:"uid"`
	Process proc.ID `json:"process"`
	// Cgroup is empty for a plain process, which has none of its own.
	Cgroup string `json:"cgroup,omitempty"`
}

// Share returns the share with this name.
func (h Holder) Share(name string) (booking.Share, bool) {
	i := slices.IndexFunc(h.Shares, func(share booking.Share) bool { return share.Name == name })
	if i < 0 {
		return booking.Share{}, false
	}
	return h.Shares[i], true
}

// Running returns the containers that still run.
func (h Holder) Running() []Container {
	return slices.DeleteFunc(slices.Clone(h.Containers), func(c Container) bool { return !c.Process.Alive() })
}
