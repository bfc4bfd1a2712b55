// Package claim turns a pod's shares into a ResourceClaim, and an allocated claim into a booking.
// A claim takes of each GPU what mpsd needs free there, which is never less than it books.
package claim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
)

// MaxGPUs is how many GPUs one claim can name, summed over its shares.
const MaxGPUs = resourcev1.AllocationResultsMaxSize

// choice is one way to meet a request for one GPU.
type choice struct {
	need
	// selector is the same for each size of GPU. kube-scheduler keeps ten compiled, and with more would compile them for each node.
	selector string
}

// need is what a request takes of a GPU of one size, or of any size if usable is zero.
type need struct {
	load   booking.Load
	usable size.MiB
}

func dependsOnSize(r request.Request) bool { return r.Part.IsSet() || r.Proportional }

func needOn(r request.Request, usable size.MiB) need {
	if !dependsOnSize(r) {
		return need{load: loadOn(r, usable)}
	}
	return need{loadOn(r, usable), usable}
}

// Fits reports whether a claim can hold the pod's shares, counting "all" as one GPU.
func Fits(pod request.Pod) bool {
	gpus := 0
	for _, r := range pod.Requests {
		gpus += max(r.GPUs, 1)
	}
	return gpus <= MaxGPUs
}

// Spec returns the claim for a pod that Fits. A percentage, proportional compute and "all" are worked out for the
// nodes given, and are refused while none of those could hold them.
func Spec(pod request.Pod, nodes []inventory.Node, cfg config.Config) (resourcev1.DeviceClaim, error) {
	var spec resourcev1.DeviceClaim
	sizeBySelector := slices.ContainsFunc(nodes, func(n inventory.Node) bool { return n.LacksSizeCapacity })
	for share, r := range pod.Requests {
		find := choicesForCount
		if r.GPUs == 0 {
			find = choicesForAll
		}
		gpus, err := find(r, nodes, cfg)
		if err != nil {
			return spec, err
		}
		// 1.34's scheduler mishandles a count, so each GPU is a request of its own.
		var names []string
		for i, choices := range gpus {
			names = append(names, requestName(share, i))
			spec.Requests = append(spec.Requests, deviceRequest(names[i], choices, sizeBySelector))
		}
		if r.GPUs > 1 {
			spec.Constraints = append(spec.Constraints,
				resourcev1.DeviceConstraint{Requests: names, DistinctAttribute: qualified(inventory.AttrUUID)},
				resourcev1.DeviceConstraint{Requests: names, MatchAttribute: qualified(inventory.AttrGroup)})
		}
	}
	if len(spec.Requests) > MaxGPUs {
		return spec, refusal.New(refusal.TooComplex, "the pod's shares come to %d GPUs, and a ResourceClaim holds %d; "+
			"give counts in place of all, or split the pod", len(spec.Requests), MaxGPUs)
	}
	return spec, nil
}

func requestName(share, gpu int) string { return fmt.Sprintf("share%d-gpu%d", share, gpu) }

// choicesForCount returns the choices for each GPU of a request that gives a count.
func choicesForCount(r request.Request, nodes []inventory.Node, cfg config.Config) ([][]choice, error) {
	sizes := []size.MiB{0}
	if dependsOnSize(r) {
		sizes = commonSizes(r, nodes, cfg)
		if len(sizes) == 0 {
			return nil, noNodeFor(r, nodes, cfg)
		}
	}
	gpus := make([][]choice, r.GPUs)
	for i := range gpus {
		tests := filters(r)
		if r.GPUs > 1 {
			// Taken in order, the i-th has i GPUs before it and the rest after. Saying so spares the scheduler trying every order.
			rank := attribute(inventory.AttrRank)
			tests = append(tests, fmt.Sprintf("%s >= %d && %s - %s >= %d", rank, i, attribute(inventory.AttrPeers), rank, r.GPUs-i))
		}
		for _, usable := range sizes {
			gpus[i] = append(gpus[i], choice{needOn(r, usable), strings.Join(tests, " && ")})
		}
	}
	return gpus, nil
}

func loadOn(r request.Request, usable size.MiB) booking.Load {
	return booking.Load{Memory: r.MemoryOn(usable), Compute: r.ComputeOn(usable), Shares: 1}
}

// commonSizes returns the sizes of GPU that suit a request, least first: the commonest, if it can't list them all.
func commonSizes(r request.Request, nodes []inventory.Node, cfg config.Config) []size.MiB {
	counts := map[size.MiB]int{}
	for _, n := range nodes {
		for _, g := range n.GPUs {
			memory := r.MemoryOn(g.Usable)
			if memory >= placement.LeastMemory(r, cfg) && memory <= g.Usable && r.MatchesUUID(g.UUID) && r.MatchesModel(g.Model) {
				counts[g.Usable]++
			}
		}
	}
	sizes := slices.SortedFunc(maps.Keys(counts), func(a, b size.MiB) int { return cmp.Or(counts[b]-counts[a], cmp.Compare(a, b)) })
	return slices.Sorted(slices.Values(sizes[:min(len(sizes), resourcev1.FirstAvailableDeviceRequestMaxSize)]))
}

func filters(r request.Request) []string {
	var tests, models []string
	if len(r.UUIDs) > 0 {
		tests = append(tests, oneOf(inventory.AttrUUID, r.UUIDs))
	}
	for _, model := range r.Models {
		var words []string
		for _, word := range request.Words(model) {
			words = append(words, fmt.Sprintf("%s.contains(%q)", attribute(inventory.AttrWords), " "+word+" "))
		}
		models = append(models, strings.Join(words, " && "))
	}
	if len(models) > 0 {
		tests = append(tests, "("+strings.Join(models, " || ")+")")
	}
	return tests
}

func deviceRequest(name string, choices []choice, sizeBySelector bool) resourcev1.DeviceRequest {
	var subRequests []resourcev1.DeviceSubRequest
	for _, c := range choices {
		sub := resourcev1.DeviceSubRequest{
			Name: fmt.Sprintf("%dmi", c.load.Memory), DeviceClassName: inventory.Driver,
			Capacity: &resourcev1.CapacityRequirements{Requests: inventory.AmountsOf(c.load)},
		}
		if slices.ContainsFunc(subRequests, func(other resourcev1.DeviceSubRequest) bool { return other.Name == sub.Name }) {
			sub.Name += "-" + strconv.Itoa(len(subRequests))
		}
		if c.usable != 0 && sizeBySelector {
			sub.Selectors = append(sub.Selectors, selector(fmt.Sprintf("%s == %d", attribute(inventory.AttrUsable), c.usable)))
		} else if c.usable != 0 {
			sub.Capacity.Requests[inventory.SizeCapacity(c.usable)] = resource.MustParse("0")
		}
		if c.selector != "" {
			sub.Selectors = append(sub.Selectors, selector(c.selector))
		}
		subRequests = append(subRequests, sub)
	}
	if len(subRequests) > 1 {
		return resourcev1.DeviceRequest{Name: name, FirstAvailable: subRequests}
	}
	return resourcev1.DeviceRequest{Name: name, Exactly: &resourcev1.ExactDeviceRequest{
		DeviceClassName: inventory.Driver, Capacity: subRequests[0].Capacity, Selectors: subRequests[0].Selectors,
	}}
}

func selector(test string) resourcev1.DeviceSelector {
	expression := fmt.Sprintf("cel.bind(gpu, device.attributes[%q], %s)", inventory.Driver, test)
	return resourcev1.DeviceSelector{CEL: &resourcev1.CELDeviceSelector{Expression: expression}}
}

func attribute(name string) string { return "gpu." + name }

func qualified(name string) *resourcev1.FullyQualifiedName {
	return new(resourcev1.FullyQualifiedName(inventory.Driver + "/" + name))
}

func oneOf(name string, values []string) string {
	var quoted []string
	for _, value := range values {
		quoted = append(quoted, strconv.Quote(value))
	}
	slices.Sort(quoted)
	return fmt.Sprintf("%s in [%s]", attribute(name), strings.Join(slices.Compact(quoted), ", "))
}
