package claim_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/plugin/dra/internal/claim"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
)

// nodeOf has GPUs GPU-0, GPU-1 and so on, of these sizes.
func nodeOf(sizes ...size.MiB) inventory.Node {
	n := inventory.Node{Name: "gpu-node"}
	for i, usable := range sizes {
		card := node.GPU{UUID: fmt.Sprint("GPU-", i), Model: "NVIDIA L4"}
		n.GPUs = append(n.GPUs, booking.GPU{GPU: card, Index: i, Pool: "shared", Usable: usable})
	}
	return n
}

func given(request, device string, memory size.MiB) resourcev1.DeviceRequestAllocationResult {
	return resourcev1.DeviceRequestAllocationResult{
		Driver: inventory.Driver, Request: request, Device: device,
		ConsumedCapacity: inventory.AmountsOf(booking.Load{Memory: memory, Shares: min(int(memory), 1)}),
	}
}

func allocated(results ...resourcev1.DeviceRequestAllocationResult) *resourcev1.ResourceClaim {
	c := &resourcev1.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: "claim", UID: "claim-uid"}}
	c.Status.Allocation = &resourcev1.AllocationResult{Devices: resourcev1.DeviceAllocationResult{Results: results}}
	return c
}

func TestBookingRefusesAClaimThatIsNotOneShare(t *testing.T) {
	for want, c := range map[string]*resourcev1.ResourceClaim{
		"gpu-0 twice":                     allocated(given("a", "gpu-0", 1024), given("b", "gpu-0", 1024)),
		"ask for the same on each":        allocated(given("a", "gpu-0", 1024), given("b", "gpu-1", 2048)),
		"DRAConsumableCapacity":           allocated(resourcev1.DeviceRequestAllocationResult{Driver: inventory.Driver, Device: "gpu-0"}),
		"gpu-7, which the node no longer": allocated(given("a", "gpu-7", 1024)),
	} {
		_, err := claim.Booking(c, nodeOf(20000, 20000).GPUs)
		require.ErrorContains(t, err, want)
	}
}

func TestBookingIsThePodsOnlyIfTheClaimIsReservedForIt(t *testing.T) {
	c := allocated(given("share0-gpu0/1024mi", "gpu-1", 1024), given("share0-gpu1/0mi", "gpu-1", 0), given("share1-gpu0", "gpu-0", 1024))
	c.Labels = map[string]string{claim.SpecLabel: "any"}
	c.Annotations = map[string]string{"mpshare.dev/memory": "1Gi", "mpshare.dev/gpus": "all", "mpshare.dev/side.memory": "1Gi"}
	c.OwnerReferences = []metav1.OwnerReference{{Name: "web", UID: "web-uid", Controller: new(true)}}
	c.Status.ReservedFor = []resourcev1.ResourceClaimConsumerReference{{Name: "web", UID: "web-uid"}}
	booking, err := claim.Booking(c, nodeOf(20000, 20000).GPUs)
	require.NoError(t, err)
	require.Equal(t, api.Holder{Kind: api.KindPod, ID: "web-uid", Name: "web"}, booking.Holder)
	require.Equal(t, map[string][]string{"": {"GPU-1"}, "side": {"GPU-0"}}, booking.GPUs)

	c.Status.ReservedFor[0].UID = "another"
	require.Equal(t, api.KindClaim, claim.Holder(c).Kind)
}

func templateFor(t testing.TB, annotations map[string]string, nodes []inventory.Node) (*resourcev1.ResourceClaimTemplate, error) {
	t.Helper()
	asked, err := request.ParsePod(annotations)
	require.NoError(t, err)
	return claim.Template(annotations, asked, nodes, config.Default())
}

func TestPercentageKeepsTheCommonestSizes(t *testing.T) {
	nodes := []inventory.Node{nodeOf(1000, 2000, 3000, 4000, 5000, 6000, 7000, 8000, 9000, 9001), nodeOf(9000, 9001)}
	template, err := templateFor(t, map[string]string{"mpshare.dev/memory": "50%"}, nodes)
	require.NoError(t, err)
	var names []string
	for _, way := range template.Spec.Spec.Devices.Requests[0].FirstAvailable {
		names = append(names, way.Name)
	}
	require.Equal(t, []string{"1000mi", "1500mi", "2000mi", "2500mi", "3000mi", "3500mi", "4500mi", "4500mi-7"}, names)
}

func TestTemplateSaysWhyNoNodeWillDo(t *testing.T) {
	nodes := []inventory.Node{nodeOf(20000, 4000)}
	for want, annotations := range map[string]map[string]string{
		"invalid-request: no node could hold it; on gpu-node": {"mpshare.dev/memory": "1%"},
		"no-such-gpu: no node could hold it; on gpu-node":     {"mpshare.dev/memory": "8Gi", "mpshare.dev/gpus": "all"},
	} {
		_, err := templateFor(t, annotations, nodes)
		require.ErrorContains(t, err, want)
	}
}

func TestProportionalComputeIsCountedForEachSizeOfGPU(t *testing.T) {
	nodes := []inventory.Node{nodeOf(16000, 40000), nodeOf(2000)}
	small, large := booking.Load{Memory: 4000, Compute: 25, Shares: 1}, booking.Load{Memory: 4000, Compute: 10, Shares: 1}
	for gpus, want := range map[string][][]booking.Load{"1": {{small, large}}, "all": {{small}, {large}}} {
		template, err := templateFor(t, map[string]string{
			"mpshare.dev/memory": "4000Mi", "mpshare.dev/compute": "proportional", "mpshare.dev/gpus": gpus,
		}, nodes)
		require.NoError(t, err)
		var got [][]booking.Load
		for _, r := range template.Spec.Spec.Devices.Requests {
			var loads []booking.Load
			if r.Exactly != nil {
				loads = append(loads, inventory.LoadOf(r.Exactly.Capacity.Requests))
			}
			for i, way := range r.FirstAvailable {
				loads = append(loads, inventory.LoadOf(way.Capacity.Requests))
				require.Contains(t, way.Capacity.Requests, inventory.SizeCapacity(nodes[0].GPUs[i].Usable))
			}
			got = append(got, loads)
		}
		require.Equal(t, want, got, gpus)
	}
}

func TestAClaimWrittenByHandMaySayWhatTheSchedulerDoesNotCount(t *testing.T) {
	c := allocated(given("gpu", "gpu-0", 1024))
	require.Empty(t, claim.IsolationOf(c, claim.Parts(c)[0]))
	c.Annotations = map[string]string{
		"mpshare.dev/isolation": "server", "mpshare.dev/priority": "low", "mpshare.dev/memory": "9Gi", "mpshare.dev/compute": "90",
	}
	prepare, err := claim.Booking(c, nodeOf(20000).GPUs)
	require.NoError(t, err)
	require.Equal(t, map[string]string{
		"mpshare.dev/isolation": "server", "mpshare.dev/priority": "low", "mpshare.dev/memory": "1024Mi", "mpshare.dev/gpus": "1",
	}, prepare.Annotations)
	require.Equal(t, booking.IsolationServer, claim.IsolationOf(c, claim.Parts(c)[0]))

	c.Annotations["mpshare.dev/isolation"] = "yes"
	_, err = claim.Booking(c, nodeOf(20000).GPUs)
	require.ErrorContains(t, err, "neither shared nor server")
}

func TestEachOfAPodsSharesHasItsOwnIsolation(t *testing.T) {
	c := allocated(given("share0-gpu0", "gpu-0", 1024), given("share1-gpu0", "gpu-0", 1024))
	c.Labels = map[string]string{claim.SpecLabel: "any"}
	c.Annotations = map[string]string{"mpshare.dev/memory": "1Gi", "mpshare.dev/side.memory": "1Gi", "mpshare.dev/side.isolation": "server"}
	c.OwnerReferences = []metav1.OwnerReference{{Name: "web", UID: "web-uid", Controller: new(true)}}
	c.Status.ReservedFor = []resourcev1.ResourceClaimConsumerReference{{Name: "web", UID: "web-uid"}}
	require.Empty(t, claim.IsolationOf(c, claim.Parts(c)[0]))
	require.Equal(t, booking.IsolationServer, claim.IsolationOf(c, claim.Parts(c)[1]))
}
