package claim

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
)

// Part is what the scheduler gave a claim of one GPU.
type Part struct {
	Request, Node, Device string
	Load                  booking.Load
}

// isOf reports whether the part is for a pod's share, by its place among the pod's requests.
func (p Part) isOf(share int) bool {
	return strings.HasPrefix(p.Request, strings.TrimSuffix(requestName(share, 0), "0"))
}

func (p Part) gpuAmong(gpus []booking.GPU) (booking.GPU, bool) {
	for _, g := range gpus {
		if inventory.DeviceName(g.UUID) == p.Device {
			return g, true
		}
	}
	return booking.GPU{}, false
}

// Parts returns what a claim holds of mpshare's devices.
func Parts(c *resourcev1.ResourceClaim) []Part {
	if c.Status.Allocation == nil {
		return nil
	}
	var parts []Part
	for _, result := range c.Status.Allocation.Devices.Results {
		name, _, _ := strings.Cut(result.Request, "/")
		part := Part{name, result.Pool, result.Device, inventory.LoadOf(result.ConsumedCapacity)}
		if result.Driver == inventory.Driver && part.Load != (booking.Load{}) {
			parts = append(parts, part)
		}
	}
	return parts
}

// Holder is the pod whose annotations the claim was made from, or else the claim itself.
func Holder(c *resourcev1.ResourceClaim) api.Holder {
	owner := metav1.GetControllerOf(c)
	// A tenant can write labels and owners, but only the scheduler reserves a claim for a pod.
	if c.Labels[SpecLabel] != "" && owner != nil && len(c.Status.ReservedFor) == 1 && c.Status.ReservedFor[0].UID == owner.UID {
		return api.Holder{Kind: api.KindPod, ID: string(owner.UID), Namespace: c.Namespace, Name: c.Status.ReservedFor[0].Name}
	}
	return api.Holder{Kind: api.KindClaim, ID: string(c.UID), Namespace: c.Namespace, Name: c.Name}
}

// Booking returns what to ask of mpsd for an allocated claim, on a node with these GPUs.
func Booking(c *resourcev1.ResourceClaim, gpus []booking.GPU) (api.PrepareRequest, error) {
	prepare := api.PrepareRequest{Claim: string(c.UID), Holder: Holder(c)}
	parts := Parts(c)
	prepare.Annotations = request.Filter(c.Annotations)
	if prepare.Holder.Kind == api.KindClaim {
		annotations, err := annotationsFor(parts)
		if err != nil {
			return prepare, err
		}
		maps.Copy(annotations, ownKeys(c))
		prepare.Annotations = annotations
	}
	pod, err := request.ParsePod(prepare.Annotations)
	if err != nil {
		return prepare, err
	}
	for _, part := range parts {
		if _, found := part.gpuAmong(gpus); !found {
			return prepare, refusal.New(refusal.NoSuchGPU, "the scheduler chose %s, which the node no longer has; create the pod again", part.Device)
		}
	}
	prepare.GPUs = pinned(parts, pod, gpus, prepare.Holder.Kind == api.KindClaim)
	return prepare, nil
}

// CheckCounted refuses a booking that is larger than what the scheduler gave its claim, as a tenant can write a claim's annotations.
func CheckCounted(c *resourcev1.ResourceClaim, prepare api.PrepareRequest, gpus []booking.GPU) error {
	pod, err := request.ParsePod(prepare.Annotations)
	given := HoldingOf(c, gpus)
	for _, r := range pod.Requests {
		for _, g := range gpus {
			if !slices.Contains(prepare.GPUs[r.Name], g.UUID) {
				continue
			}
			needed, had := loadOn(r, g.Usable), given[g.UUID]
			if needed.Memory > had.Memory || needed.Compute > had.Compute {
				return refusal.New(refusal.InvalidRequest, "the claim asks for %s and %d compute on %s, but the scheduler counted %s and %d; "+
					"create the pod again", needed.Memory, needed.Compute, g.UUID, had.Memory, had.Compute)
			}
			given[g.UUID] = had.Minus(needed)
		}
	}
	return err
}

// HoldingOf returns what a claim has of these GPUs.
func HoldingOf(c *resourcev1.ResourceClaim, gpus []booking.GPU) inventory.Holding {
	holding := inventory.Holding{}
	for _, part := range Parts(c) {
		if g, found := part.gpuAmong(gpus); found {
			holding[g.UUID] = holding[g.UUID].Plus(part.Load)
		}
	}
	return holding
}

// Pinned returns the UUIDs that a pod's claim has for each of its shares.
func Pinned(c *resourcev1.ResourceClaim, pod request.Pod, gpus []booking.GPU) map[string][]string {
	return pinned(Parts(c), pod, gpus, false)
}

// pinned gives every part of a claim that was written by hand to its one share.
func pinned(parts []Part, pod request.Pod, gpus []booking.GPU, byHand bool) map[string][]string {
	uuids := map[string][]string{}
	for share, r := range pod.Requests {
		uuids[r.Name] = []string{} // Pinned even if the claim gave it nothing.
		for _, part := range parts {
			if g, found := part.gpuAmong(gpus); found && (byHand || part.isOf(share)) {
				uuids[r.Name] = append(uuids[r.Name], g.UUID)
			}
		}
	}
	return uuids
}

// ownKeys returns what a claim that was written by hand says beside its capacity.
func ownKeys(c *resourcev1.ResourceClaim) map[string]string {
	annotations := maps.Clone(c.Annotations)
	maps.DeleteFunc(annotations, func(annotation, _ string) bool { return !request.IsClaimKey(annotation) })
	return annotations
}

// IsolationOf returns what a claim says of a part's isolation. It is empty if that is left to the node's defaults.
func IsolationOf(c *resourcev1.ResourceClaim, part Part) booking.Isolation {
	annotations := request.Filter(c.Annotations)
	byHand := Holder(c).Kind == api.KindClaim
	if byHand {
		annotations = map[string]string{request.Annotation("", request.KeyMemory): part.Load.Memory.String()}
		maps.Copy(annotations, ownKeys(c))
	}
	pod, _ := request.ParsePod(annotations) // A malformed claim has no requests, and its node says why.
	for share, r := range pod.Requests {
		if _, said := annotations[request.Annotation(r.Name, request.KeyIsolation)]; said && (byHand || part.isOf(share)) {
			return booking.Share{OwnServer: r.OwnServer}.Isolation()
		}
	}
	return ""
}

// annotationsFor spells a claim that was written by hand as one share.
func annotationsFor(parts []Part) (map[string]string, error) {
	if len(parts) == 0 {
		return nil, refusal.New(refusal.InvalidRequest,
			"the claim holds no capacity; ask for memory, drop adminAccess, and check that the DRAConsumableCapacity feature gate is on")
	}
	first := parts[0].Load
	for i, part := range parts {
		if slices.ContainsFunc(parts[:i], func(other Part) bool { return other.Device == part.Device }) {
			return nil, refusal.New(refusal.InvalidRequest, "the claim was given %s twice; "+
				"write a request for each GPU, and a constraint with distinctAttribute: %s", part.Device, *qualified(inventory.AttrUUID))
		}
		if part.Load != first {
			return nil, refusal.New(refusal.InvalidRequest, "the claim has %s and %d compute on one GPU, but %s and %d on another; "+
				"ask for the same on each", first.Memory, first.Compute, part.Load.Memory, part.Load.Compute)
		}
	}
	annotations := map[string]string{
		request.Annotation("", request.KeyMemory): first.Memory.String(),
		request.Annotation("", request.KeyGPUs):   strconv.Itoa(len(parts)),
	}
	if first.Compute > 0 {
		annotations[request.Annotation("", request.KeyCompute)] = strconv.Itoa(first.Compute)
	}
	return annotations, nil
}
