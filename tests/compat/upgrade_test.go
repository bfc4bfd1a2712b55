//go:build compat

package compat

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
	"mpshare.dev/mpshare/tests/simulator"
)

const (
	// drained is the GPU that is draining throughout, as the container of that name holds a share of it.
	drained = 3
	// clientsPerVersion is how many startClients starts.
	clientsPerVersion = 4
)

func TestUpgradeAndRollbackInterruptNoClient(t *testing.T) {
	onNodeOfRelease(t, func(n node) {
		t := n.t
		gpus := n.AwaitReady().GPUs
		releaseVersion := n.Status().Version
		stopDRA := n.startDRA()
		n.runContainer("drained", "MPSHARE_UUID="+gpus[drained].UUID)
		n.Must("mpshare", "drain", "--no-wait", gpus[drained].UUID)
		n.startClients("release")
		before := n.awaitClients(1 + clientsPerVersion)
		n.requireAdmitsRightly()
		offered := n.outputs()
		t.Logf("the release shows %d routes, fields and metrics", len(missing(offered, nil)))
		require.Subset(t, offered, []string{
			"POST http://mpsd/v1/book", "GET http://127.0.0.1:9402/readyz", "POST https://" + n.webhookAddress + "/admit",
			"metric mpshare_grants_total counter",
			"status.shares[].slices[].usedMiB", "status.ended[].cause", "doctor.checks[].findings[].code",
		}, "the release's answers were not understood")

		t.Log("the upgrade")
		stopDRA()
		n.replaceWith(current)
		stopDRA = n.startDRA()
		require.NotEqual(t, releaseVersion, n.AwaitReady().Version)
		require.Equal(t, before, n.awaitClients(1+clientsPerVersion))
		n.startClients("current")
		upgraded := n.awaitClients(1 + 2*clientsPerVersion)
		before.requireWithin(t, upgraded)
		n.requireAdmitsRightly()
		assert.Empty(t, missing(offered, n.outputs()), "the release shows these, and this tree doesn't")

		t.Log("the rollback")
		stopDRA()
		n.replaceWith(n.release)
		n.startDRA()
		require.Equal(t, releaseVersion, n.AwaitReady().Version)
		require.Equal(t, upgraded, n.awaitClients(1+2*clientsPerVersion))
		n.startClients("rollback")
		upgraded.requireWithin(t, n.awaitClients(1+3*clientsPerVersion))
		n.requireAdmitsRightly()

		t.Log("the release frees what either has booked, and ends the drain")
		n.Must("kubectl", "delete", "pods", "--all", "--grace-period=1")
		n.Must("docker", "rm", "--force", "drained", "release", "current", "rollback")
		n.AwaitHolders()
		n.Must("mpshare", "drain", gpus[drained].UUID)
		n.Must("mpshare", "drain", "--undo")
		n.Until("the GPU takes shares again", func() bool { return n.runProcess("--memory=1Gi", "--uuid="+gpus[drained].UUID).Code == 0 })
	})
}

// Every client has a share of 2Gi, and holds half of it.
const clientSpec = `"restartPolicy": "Never", "containers": [{"name": "app", "image": "localhost/workload:test",
	"command": ["gpu-client", "--alloc", "1Gi", "--hold", "inf"]`

func annotatedPod(name, node string) string {
	return fmt.Sprintf(`{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": %q, "annotations": {"mpshare.dev/memory": "2Gi"}},
		"spec": {"nodeName": %q, %s}]}}`, name, node, clientSpec)
}

func podWithClaim(name string) string {
	return fmt.Sprintf(`{"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": %[1]q}, "spec": {"devices":
		{"requests": [{"name": "gpu", "exactly": {"deviceClassName": "mpshare.dev", "capacity": {"requests": {"memory": "2Gi"}}}}]}}}
		{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": %[1]q}, "spec": {
		"resourceClaims": [{"name": "gpu", "resourceClaimName": %[1]q}],
		%s, "resources": {"claims": [{"name": "gpu"}]}}]}}`, name, clientSpec)
}

// startClients books a share in each way: by the plugin, by the webhook's claim, by a claim written by hand, and by Docker.
func (n node) startClients(name string) {
	n.t.Helper()
	n.Until("the scheduler knows of the drain", func() bool {
		return strings.Count(n.Exec("mpshare", "status", "--cluster", "-o", "json").Stdout, `"state": "ready"`) == 3
	})
	result := n.create(annotatedPod(name+"-pinned", "testnode") + annotatedPod(name+"-scheduled", "") + podWithClaim(name+"-claim"))
	require.Zero(n.t, result.Code, result)
	n.runContainer(name, "MPSHARE_COMPUTE=10")
}

func (n node) runContainer(name, variable string) {
	n.t.Helper()
	n.Must("docker", "run", "--detach", "--runtime=mpshare", "--name="+name, "--env=MPSHARE_MEMORY=2Gi", "--env="+variable,
		harness.WorkloadImage, "gpu-client", "--alloc", "1Gi", "--hold", "inf")
}

func (n node) runProcess(flags ...string) harness.Result {
	n.t.Helper()
	return n.Exec("mpshare", slices.Concat([]string{"run", "--user=0"}, flags, []string{"--", harness.Path("bin/simulator/gpu-client")})...)
}

// clients is who holds which share, as mpsd has it, and which process is on which server, as the driver has it.
type clients struct{ shares, processes []string }

func (c clients) requireWithin(t *testing.T, later clients) {
	t.Helper()
	require.Subset(t, later.shares, c.shares)
	require.Subset(t, later.processes, c.processes)
}

// awaitClients waits until just so many shares are booked and in use.
func (n node) awaitClients(count int) (found clients) {
	n.t.Helper()
	status := n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
		require.Len(c, status.Shares, count)
		for _, share := range status.Shares {
			require.NotNil(c, share.Slices[0].UsedMiB, share.Pod)
			require.Greater(c, int(*share.Slices[0].UsedMiB), 1024, share.Pod)
		}
	})
	for _, s := range status.Shares {
		require.EqualValues(n.t, 2048, s.Slices[0].BookedMiB, s.Pod)
		share := fmt.Sprintln(s.Kind, s.ID, s.Namespace, s.Pod, s.Claim, s.Container, s.GPUs, s.Compute, s.Ceiling)
		found.shares = append(found.shares, share)
	}
	var driver simulator.Status
	require.NoError(n.t, json.Unmarshal([]byte(n.Must("gpusim", "status")), &driver))
	for _, gpu := range driver.GPUs {
		for _, process := range gpu.Processes {
			if process.Server != 0 {
				found.processes = append(found.processes, fmt.Sprintf("%d on server %d of %s", process.PID, process.Server, gpu.UUID))
			}
		}
	}
	require.Len(n.t, found.processes, count)
	slices.Sort(found.shares)
	slices.Sort(found.processes)
	return found
}

// requireAdmitsRightly checks that the drain holds, that just what is unbooked can be booked, and that the limits bind.
func (n node) requireAdmitsRightly() {
	n.t.Helper()
	t, status := n.t, n.Status()
	require.True(t, status.GPUs[drained].Draining)
	require.Contains(t, n.runProcess("--memory=1Gi", "--uuid="+status.GPUs[drained].UUID).Stderr, "drain")

	const bookable = 22906
	free := bookable
	for _, share := range status.Shares {
		if share.GPUs[0] == status.GPUs[0].UUID {
			free -= int(share.Slices[0].BookedMiB)
		}
	}
	require.Less(t, free, bookable, "the clients are packed on the first GPU")
	if free >= 512 { // That is the least that a share can be.
		require.Contains(t, n.runProcess(fmt.Sprintf("--memory=%dMi", free), "--uuid="+status.GPUs[0].UUID).Stdout, "mps=true")
	}
	require.Contains(t, n.runProcess(fmt.Sprintf("--memory=%dMi", max(free+1, 512)), "--uuid="+status.GPUs[0].UUID).Stderr, "no-capacity")

	for _, enter := range []string{"docker exec release", "kubectl exec release-pinned --", "kubectl exec release-claim --"} {
		n.Must("sh", "-c", enter+" gpu-client --alloc 256Mi")
		require.Contains(t, n.Exec("sh", "-c", enter+" gpu-client --alloc 3Gi").Output(), "OUT_OF_MEMORY", enter)
	}

	overrun := n.Exec("mpshare", "run", "--user=0", "--memory=1Gi", "--uuid="+status.GPUs[2].UUID, "--",
		"env", "-u", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", harness.Path("bin/simulator/gpu-client"), "--alloc", "4Gi", "--hold", "inf")
	require.NotZero(t, overrun.Code)
	n.AwaitStatus(func(c *assert.CollectT, now api.Status) {
		assert.Len(c, now.Ended, 1, "only the overrun is ended")
		assert.Len(c, now.Shares, len(status.Shares))
	})
}
