package inventory

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
)

// A device's attributes. docs/scheduler.md explains them.
const (
	AttrUUID   = "uuid"
	AttrWords  = "words"
	AttrUsable = "usableMiB"
	AttrGroup  = "group"
	AttrRank   = "rank"
	AttrPeers  = "peers"
	AttrSlot   = "slot"
	attrModel  = "model"
	attrIndex  = "index"
	attrState  = "state"
	attrBudget = "computeBudget"
)

// A device's capacities.
const (
	memory  = "memory"
	compute = "compute"
	shares  = "shares"
)

// SizeCapacity names a capacity of zero that only GPUs of this size have. A request for none of it
// picks them out, and costs the scheduler far less than a selector on AttrUsable.
func SizeCapacity(usable size.MiB) resourcev1.QualifiedName {
	return resourcev1.QualifiedName(fmt.Sprintf("usable_%d", usable))
}

// Amounts are what a request takes of each capacity.
type Amounts = map[resourcev1.QualifiedName]resource.Quantity

// AmountsOf spells a load as capacities.
func AmountsOf(load booking.Load) Amounts {
	return Amounts{
		memory:  *resource.NewQuantity(int64(load.Memory)<<20, resource.BinarySI),
		compute: count(load.Compute), shares: count(load.Shares),
	}
}

// LoadOf undoes AmountsOf, rounding up.
func LoadOf(amounts Amounts) booking.Load {
	value := func(name resourcev1.QualifiedName) int64 { return new(amounts[name]).Value() }
	return booking.Load{Memory: size.MiB((value(memory) + 1<<20 - 1) >> 20), Compute: int(value(compute)), Shares: int(value(shares))}
}

func count[N int | size.MiB](n N) resource.Quantity {
	return *resource.NewQuantity(int64(n), resource.DecimalSI)
}

// DeviceName follows the UUID, so that an allocation keeps its GPU when the node's order changes.
func DeviceName(uuid string) string { return strings.Join(request.Words(uuid), "-") }

// Devices describes each GPU to the scheduler. What the scheduler didn't place comes off the capacity.
func Devices(status api.Status) []resourcev1.Device {
	n := Of(status)
	for i := range n.GPUs {
		n.GPUs[i].Booked = booking.Load{}
	}
	for _, share := range status.Shares {
		for _, slice := range share.Slices {
			if i := slices.IndexFunc(n.GPUs, func(g booking.GPU) bool { return g.UUID == slice.UUID }); i >= 0 {
				n.GPUs[i].Booked = n.GPUs[i].Booked.Plus(uncounted(share, slice))
			}
		}
	}
	layout := n.Layout()
	var devices []resourcev1.Device
	for _, g := range n.GPUs {
		devices = append(devices, resourcev1.Device{
			Name: DeviceName(g.UUID), AllowMultipleAllocations: new(true),
			Attributes: n.attributes(g, layout), Capacity: capacity(g.Usable, n.free(g)),
		})
	}
	return devices
}

// uncounted is what a slice has booked and no claim holds: all of it, or what a resize has added.
func uncounted(share api.ShareStatus, slice api.SliceStatus) booking.Load {
	if share.Claim == "" {
		return booking.Load{Memory: slice.BookedMiB, Compute: share.Compute, Shares: 1}
	}
	return booking.Load{Memory: max(slice.BookedMiB-cmp.Or(slice.ResizedFromMiB, slice.BookedMiB), 0)}
}

func (n Node) free(g booking.GPU) booking.Load {
	return booking.Load{
		Memory:  max(g.Usable-g.Foreign-g.Booked.Memory, 0),
		Compute: max(n.ComputeBudget-g.Booked.Compute, 0),
		Shares:  max(placement.MaxShares-g.Booked.Shares, 0),
	}
}

func (n Node) attributes(g booking.GPU, layout string) map[resourcev1.QualifiedName]resourcev1.DeviceAttribute {
	text := func(s string) resourcev1.DeviceAttribute {
		s = s[:min(len(s), resourcev1.DeviceAttributeMaxValueLength)]
		return resourcev1.DeviceAttribute{StringValue: new(strings.ToValidUTF8(s, ""))}
	}
	number := func(i int) resourcev1.DeviceAttribute { return resourcev1.DeviceAttribute{IntValue: new(int64(i))} }
	peers := slices.DeleteFunc(slices.Clone(n.GPUs), func(other booking.GPU) bool { return group(other) != group(g) })
	return map[resourcev1.QualifiedName]resourcev1.DeviceAttribute{
		AttrUUID:   text(g.UUID),
		attrModel:  text(g.Model),
		AttrWords:  text(" " + strings.Join(request.Words(g.Model), " ") + " "),
		attrIndex:  number(g.Index),
		attrState:  text(State(g)),
		AttrUsable: number(int(g.Usable)),
		attrBudget: number(n.ComputeBudget),
		AttrGroup:  text(group(g)),
		AttrRank:   number(slices.IndexFunc(peers, func(other booking.GPU) bool { return other.UUID == g.UUID })),
		AttrPeers:  number(len(peers)),
		AttrSlot:   text(Slot(layout, g.Index)),
	}
}

// capacity lets a claim leave out any amount: it then takes all the memory, no compute and one share.
func capacity(usable size.MiB, free booking.Load) map[resourcev1.QualifiedName]resourcev1.DeviceCapacity {
	defaults := AmountsOf(booking.Load{Memory: free.Memory, Shares: 1})
	steps := AmountsOf(booking.Load{Memory: 1, Compute: 1, Shares: 1})
	capacities := map[resourcev1.QualifiedName]resourcev1.DeviceCapacity{SizeCapacity(usable): {Value: count(0)}}
	for name, value := range AmountsOf(free) {
		policy := &resourcev1.CapacityRequestPolicy{Default: new(defaults[name])}
		if !value.IsZero() { // The API refuses a step that is above the capacity.
			policy.ValidRange = &resourcev1.CapacityRequestPolicyRange{Min: new(count(0)), Step: new(steps[name])}
		}
		capacities[name] = resourcev1.DeviceCapacity{Value: value, RequestPolicy: policy}
	}
	return capacities
}

// FromSlices undoes Devices. Booked has what the scheduler didn't place. A node whose GPUs are still being
// added or removed is left out, but not one whose slices are only being updated in turn.
func FromSlices(published []resourcev1.ResourceSlice) []Node {
	pools := map[string][]*resourcev1.ResourceSlice{}
	for i, slice := range published {
		pools[slice.Spec.Pool.Name] = append(pools[slice.Spec.Pool.Name], &published[i])
	}
	var nodes []Node
	for name, pool := range pools {
		slices.SortFunc(pool, func(a, b *resourcev1.ResourceSlice) int {
			return cmp.Compare(a.Spec.Pool.Generation, b.Spec.Pool.Generation)
		})
		n, gpus := Node{Name: name}, map[string]booking.GPU{}
		for _, slice := range pool {
			for _, device := range slice.Spec.Devices {
				gpus[device.Name], n.ComputeBudget = readDevice(device)
				_, has := device.Capacity[SizeCapacity(gpus[device.Name].Usable)]
				n.LacksSizeCapacity = n.LacksSizeCapacity || !has
			}
		}
		if int64(len(gpus)) == pool[len(pool)-1].Spec.Pool.ResourceSliceCount {
			n.GPUs = slices.SortedFunc(maps.Values(gpus), func(a, b booking.GPU) int { return cmp.Compare(a.Index, b.Index) })
			nodes = append(nodes, n)
		}
	}
	return sortByName(nodes)
}

func readDevice(device resourcev1.Device) (g booking.GPU, budget int) {
	text := func(name resourcev1.QualifiedName) string {
		return *cmp.Or(device.Attributes[name].StringValue, new(""))
	}
	number := func(name resourcev1.QualifiedName) int {
		return int(*cmp.Or(device.Attributes[name].IntValue, new(int64)))
	}
	g = booking.GPU{Index: number(attrIndex), Pool: text(AttrGroup), Usable: size.MiB(number(AttrUsable))}
	g.UUID, g.Model, budget = text(AttrUUID), text(attrModel), number(attrBudget)
	switch state := text(attrState); state {
	case Ready:
	case unused:
		g.Unusable = "see `mpshare status` on the node"
		return g, budget
	default:
		g.Closed = refusal.New(refusal.Reason(state), "see `mpshare status` on the node")
	}
	amounts := Amounts{}
	for name, c := range device.Capacity {
		amounts[name] = c.Value
	}
	free := LoadOf(amounts)
	g.Booked = booking.Load{Memory: g.Usable - free.Memory, Compute: budget - free.Compute, Shares: placement.MaxShares - free.Shares}
	return g, budget
}
