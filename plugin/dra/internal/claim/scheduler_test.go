package claim_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/plugin/dra/internal/claim"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
)

// compiledSelectors is how many kube-scheduler keeps. With more in a claim, it compiles them again for each node.
const compiledSelectors = 10

var fleetSizes = [][]size.MiB{{15000}, {22000, 22000, 22000, 22000}, {21990, 80000, 15000}, {24000}, {46000, 46000, 46000, 46000}}

// publish returns the slices of nodes with GPUs of these sizes.
func publish(nodes [][]size.MiB) (published []resourcev1.ResourceSlice) {
	for i, sizes := range nodes {
		name, status := fmt.Sprint("node-", i), api.Status{Config: config.Default()}
		for _, g := range nodeOf(sizes...).GPUs {
			status.GPUs = append(status.GPUs, api.GPUStatus{GPU: g})
		}
		for _, device := range inventory.Devices(status) {
			published = append(published, resourcev1.ResourceSlice{
				ObjectMeta: metav1.ObjectMeta{Name: name + device.Name},
				Spec: resourcev1.ResourceSliceSpec{
					Driver: inventory.Driver, NodeName: &name, Devices: []resourcev1.Device{device},
					Pool: resourcev1.ResourcePool{Name: name, ResourceSliceCount: int64(len(sizes))},
				},
			})
		}
	}
	return published
}

type oneClass struct{ *resourcev1.DeviceClass }

func (c oneClass) List() ([]*resourcev1.DeviceClass, error) {
	return []*resourcev1.DeviceClass{c.DeviceClass}, nil
}

func (c oneClass) Get(string) (*resourcev1.DeviceClass, error) { return c.DeviceClass, nil }

// allocateFunc returns nil if the claim doesn't fit on the node.
type allocateFunc func(c *resourcev1.ResourceClaim, node string) *resourcev1.AllocationResult

// newAllocator returns kube-scheduler's own code for choosing a claim's devices.
func newAllocator(t testing.TB, published []resourcev1.ResourceSlice) allocateFunc {
	ours := resourcev1.DeviceSelector{CEL: &resourcev1.CELDeviceSelector{Expression: classSelector}}
	class := &resourcev1.DeviceClass{Spec: resourcev1.DeviceClassSpec{Selectors: []resourcev1.DeviceSelector{ours}}}
	var pointers []*resourcev1.ResourceSlice
	for i := range published {
		pointers = append(pointers, &published[i])
	}
	allocator, err := structured.NewAllocator(t.Context(), structured.Features{ConsumableCapacity: true, PrioritizedList: true},
		structured.AllocatedState{}, oneClass{class}, pointers, cel.NewCache(compiledSelectors, cel.Features{EnableConsumableCapacity: true}))
	require.NoError(t, err)
	return func(c *resourcev1.ResourceClaim, node string) *resourcev1.AllocationResult {
		results, err := allocator.Allocate(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}, []*resourcev1.ResourceClaim{c})
		require.NoError(t, err)
		if len(results) == 0 {
			return nil
		}
		return &results[0]
	}
}

const classSelector = `device.driver == "mpshare.dev" && device.attributes["mpshare.dev"].state == "ready"`

var fleetAsks = []string{
	"memory=2Gi", "memory=2Gi model=L4", "memory=2Gi gpus=3", "memory=2Gi gpus=all",
	"fraction=1/6", "fraction=1/6 gpus=3", "fraction=1/6 gpus=all", "memory=2Gi compute=proportional",
}

func annotationsOf(asks string) map[string]string {
	annotations := map[string]string{}
	for ask := range strings.FieldsSeq(asks) {
		key, value, _ := strings.Cut(ask, "=")
		annotations[request.Prefix+key] = value
	}
	return annotations
}

// claimFor returns a pod's claim, with the API server's defaults.
func claimFor(t testing.TB, asks string, nodes []inventory.Node) *resourcev1.ResourceClaim {
	template, err := templateFor(t, annotationsOf(asks), nodes)
	require.NoError(t, err)
	for _, r := range template.Spec.Spec.Devices.Requests {
		if r.Exactly != nil {
			r.Exactly.AllocationMode, r.Exactly.Count = resourcev1.DeviceAllocationModeExactCount, 1
		}
		for i := range r.FirstAvailable {
			r.FirstAvailable[i].AllocationMode, r.FirstAvailable[i].Count = resourcev1.DeviceAllocationModeExactCount, 1
		}
	}
	c := &resourcev1.ResourceClaim{ObjectMeta: template.Spec.ObjectMeta, Spec: template.Spec.Spec}
	c.OwnerReferences = []metav1.OwnerReference{{UID: "web", Controller: new(true)}}
	c.Status.ReservedFor = []resourcev1.ResourceClaimConsumerReference{{UID: "web"}}
	return c
}

func TestTheSchedulerCountsWhatTheNodeBooks(t *testing.T) {
	random, cfg := rand.New(rand.NewPCG(1, 2)), config.Default()
	for round := range 20 {
		sizes := make([][]size.MiB, 4)
		for i := range sizes {
			for range 1 + random.IntN(4) {
				sizes[i] = append(sizes[i], []size.MiB{1500, 15000, 22000, 22001, 80000}[random.IntN(5)])
			}
		}
		sizes = append(sizes, []size.MiB{22000, 22000, 22000})
		published := publish(sizes)
		if round%2 == 1 { // This node still runs the first release.
			for i, usable := range sizes[0] {
				delete(published[i].Spec.Devices[0].Capacity, inventory.SizeCapacity(usable))
			}
		}
		nodes, allocate := inventory.FromSlices(published), newAllocator(t, published)
		for _, asks := range fleetAsks {
			c := claimFor(t, asks, nodes)
			pod, err := request.ParsePod(c.Annotations)
			require.NoError(t, err)
			for _, n := range nodes {
				_, refused := claim.PlaceAlone(pod, n, cfg)
				c.Status.Allocation = allocate(c, n.Name)
				require.Equal(t, refused == nil, c.Status.Allocation != nil, "%s on %s of %v", asks, n.Name, sizes)
				if refused != nil {
					continue
				}
				prepare, err := claim.Booking(c, n.GPUs)
				require.NoError(t, err)
				require.NoError(t, claim.CheckCounted(c, prepare, n.GPUs))
				shares, err := placement.Place(n.GPUs, cfg, placement.Ask{Pod: pod, Pinned: prepare.GPUs})
				require.NoError(t, err)
				require.Equal(t, inventory.HoldingOf(shares), claim.HoldingOf(c, n.GPUs), "%s on %s of %v", asks, n.Name, sizes)
			}
		}
	}
}

func TestTheSchedulerCanKeepAClaimsSelectorsCompiled(t *testing.T) {
	nodes := inventory.FromSlices(publish(fleetSizes))
	for _, asks := range fleetAsks {
		expressions := map[string]bool{classSelector: true}
		for _, r := range claimFor(t, asks, nodes).Spec.Devices.Requests {
			var selectors []resourcev1.DeviceSelector
			if r.Exactly != nil {
				selectors = r.Exactly.Selectors
			}
			for _, sub := range r.FirstAvailable {
				selectors = append(selectors, sub.Selectors...)
			}
			for _, s := range selectors {
				expressions[s.CEL.Expression] = true
			}
		}
		require.LessOrEqual(t, len(expressions), compiledSelectors, asks)
	}
}

// BenchmarkAllocate is kube-scheduler's work for one pod on five nodes.
func BenchmarkAllocate(b *testing.B) {
	published := publish(fleetSizes)
	nodes := inventory.FromSlices(published)
	for _, asks := range fleetAsks {
		b.Run(strings.ReplaceAll(asks, "/", ":"), func(b *testing.B) {
			allocate, c := newAllocator(b, published), claimFor(b, asks, nodes)
			for b.Loop() {
				for _, n := range nodes {
					allocate(c, n.Name)
				}
			}
		})
	}
}
