//go:build node

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
)

const ownServer = "isolation=server"

// awaitNoOwnServers waits until nothing is left of any share's own server.
func awaitNoOwnServers(t *testing.T, n *harness.Node) {
	t.Helper()
	n.Eventually(func(c *assert.CollectT) {
		processes, _ := driver.MPSProcesses()
		assert.False(c, slices.ContainsFunc(processes, func(p driver.MPSProcess) bool { return strings.Contains(p.PoolDir, "/servers/") }))
		for _, pattern := range []string{"/run/mpshare/servers/*", "/run/mpshare/logs/share-*"} {
			left, _ := filepath.Glob(pattern)
			assert.Empty(c, left)
		}
	})
}

func TestAServerSharesLimitsHoldWithoutItsVariables(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		app := askingPod(n, "own", "memory=4Gi", "compute=25", "gpus=2", ownServer).Run(harness.Container{UID: 1000})
		env := app.Env()
		assert.Equal(t, "0=4016M", env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"])
		assert.Equal(t, "4016", env["MPSHARE_GRANTED_MEMORY"])
		for _, command := range []string{
			"gpu-client", "env -i $(which gpu-client)", "gpu-client --device 1", "CUDA_VISIBLE_DEVICES=1 gpu-client",
			"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=20G CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=100 gpu-client",
		} {
			assert.Regexp(t, `sms=14 .*mps=true`, app.Must("sh", "-c", command+" --alloc 3800Mi"), command)
			assert.Contains(t, app.Exec("sh", "-c", command+" --alloc 4000Mi").Stderr, "OUT_OF_MEMORY", command)
		}
		share := shareOf(n.Status(), "own")
		assert.Equal(t, booking.IsolationServer, share.Isolation)
		require.Len(t, share.Servers, 1)
		assert.Equal(t, []string{"DEFAULT", "DEFAULT", "EXCLUSIVE_PROCESS", "EXCLUSIVE_PROCESS"}, computeModes(t, n))
		awaitHealth(n)

		signal(t, share.Servers[0].DaemonPID, syscall.SIGKILL)
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
			server := shareOf(status, "own").Servers[0]
			assert.True(c, server.Ready && server.Restarts == 1)
		})
		assert.Contains(t, app.Exec("sh", "-c", "env -i $(which gpu-client) --alloc 4000Mi").Stderr, "OUT_OF_MEMORY")

		app.Pod.Remove()
		awaitNoOwnServers(t, n)
	})
}

func TestAFullCardOfBothKindsLosesNoProcess(t *testing.T) {
	onNode(t, harness.Options{Config: "enforcement: strict"}, func(t *testing.T, n *harness.Node) {
		var apps []*harness.Instance
		for i, isolation := range []string{"shared", "server", "server", "server"} {
			apps = append(apps, runClient(askingPod(n, fmt.Sprint("p", i), "fraction=0.25", "isolation="+isolation), "3Gi", "--fill"))
		}
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
			for _, share := range status.Shares {
				require.NotNil(c, share.Slices[0].UsedMiB)
				assert.InDelta(c, int(share.Slices[0].BookedMiB), int(*share.Slices[0].UsedMiB), 16, "its server counts as its own")
			}
			assert.Empty(c, status.GPUs[0].Outsiders)
		})
		apps[3].Pod.Remove()
		apps[3] = runClient(askingPod(n, "next", "fraction=0.25", ownServer), "3Gi", "--fill")
		for _, app := range apps {
			requireUninterrupted(t, n, app)
		}
		assert.Empty(t, n.Status().Ended)

		apps[1].Pod.Remove()
		greedy := askingPod(n, "greedy", "fraction=0.25", ownServer).Run(harness.Container{})
		spawnClient(n, greedy, "gpu-client --busy --alloc 2Gi")
		apps[2].Stop()
		n.Until("there is room to overrun", func() bool { return len(deadClients(t, n)) == 0 })
		spawnClient(n, greedy, "gpu-client --busy --alloc 2Gi")
		greedy.AwaitLog("mpshare: overrun: ")
		greedy.AwaitLog("MPS_CLIENT_TERMINATED")
	})
}

func TestAFaultStaysInItsServer(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		pods := map[string]*harness.Sandbox{
			"shared": askingPod(n, "shared", "memory=3Gi"),
			"a":      askingPod(n, "a", "memory=3Gi", ownServer), "b": askingPod(n, "b", "memory=3Gi", ownServer),
		}
		apps := map[string]*harness.Instance{}
		for name, pod := range pods {
			apps[name] = runClient(pod, "1Gi")
		}
		for _, faulty := range []string{"a", "shared"} {
			apps[faulty].Spawn("gpu-client --illegal-access --hold inf")
			assert.Contains(t, apps[faulty].Wait().Stdout, "mpshare: fault: ")
			apps[faulty] = pods[faulty].RunEventually(harness.Container{Command: []string{"gpu-client", "--hold", "inf"}})
			apps[faulty].AwaitLog("mps=true")
			for _, app := range apps {
				requireUninterrupted(t, n, app)
			}
		}

		n.Fault("server-fails", "out-of-luck")
		signal(t, n.Status().Pools[0].ServerPID, syscall.SIGKILL)
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.False(c, status.Ready) })
		apps["a"].Stop()
		runClient(pods["a"], "1Gi") // It needs nothing of the shared server.

		signal(t, shareOf(n.Status(), "b").Servers[0].ServerPID, syscall.SIGKILL)
		n.Eventually(func(c *assert.CollectT) {
			assert.Regexp(c, `the server of pod "default/b": .*out-of-luck`, n.Exec("mpshare", "doctor").Stdout)
		})
	})
}

func TestManyServersOfDifferentUsersOutliveMpsd(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		require.Equal(t, 550, n.Status().Driver.Branch())
		apps := []*harness.Instance{runClient(askingPod(n, "shared", "memory=512Mi"), "64Mi")}
		for i := range 24 {
			pod := askingPod(n, fmt.Sprint("own-", i), "memory=600Mi", ownServer)
			apps = append(apps, pod.Run(harness.Container{UID: int64(1000 + i), Command: []string{"gpu-client", "--hold", "inf"}}))
			apps[i+1].AwaitLog("mps=true")
		}
		servers := func(status api.Status) (all []api.PoolStatus) {
			for _, share := range status.Shares {
				all = append(all, share.Servers...)
			}
			return all
		}
		before := servers(n.Status())
		require.Len(t, before, 24)
		_, err := apps[1].Pod.TryRun(harness.Container{Name: "other-user", UID: 7})
		harness.RequireRefused(t, err, refusal.UserConflict)

		for _, loseLedger := range []bool{false, true} {
			n.Crash(harness.MPSD)
			if loseLedger {
				require.NoError(t, os.RemoveAll("/run/mpshare/ledger"))
				require.NoError(t, os.RemoveAll(backupDir))
			}
			n.Start(harness.MPSD)
			n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.Equal(c, before, servers(status)) })
			assert.Equal(t, []string{"DEFAULT"}, computeModes(t, n))
			for _, app := range apps {
				requireUninterrupted(t, n, app)
			}
		}

		for _, app := range apps[1:] {
			app.Pod.Remove()
		}
		awaitNoOwnServers(t, n)
		n.Until("the GPU is exclusive again", func() bool { return computeModes(t, n)[0] == "EXCLUSIVE_PROCESS" })
		requireUninterrupted(t, n, apps[0])
		awaitHealth(n)
	})
}

func TestAServerShareOnOtherNodes(t *testing.T) {
	for name, options := range map[string]harness.Options{
		"MIG": {GPUs: "h100-mig"}, "driver 580": {GPUs: "h200"}, "the GPU Operator's driver": {GPUs: "l4x4", Layout: "operator"},
	} {
		t.Run(name, func(t *testing.T) {
			onNode(t, options, func(t *testing.T, n *harness.Node) {
				app := runClient(askingPod(n, "own", "memory=2Gi", "gpus=all", ownServer), "1Gi")
				assert.Contains(t, app.Exec("sh", "-c", "env -i $(which gpu-client) --alloc 2Gi").Stderr, "OUT_OF_MEMORY")
				assert.Equal(t, n.Status().Driver.NeedsSharedShm(), shareOf(n.Status(), "own").Servers[0].SharedShm)

				client := harness.Path("bin/simulator/gpu-client")
				result := n.Exec("mpshare", "run", "--memory", "2Gi", "--isolation", "server", "--",
					"env", "-u", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", client, "--alloc", "2Gi")
				assert.Contains(t, result.Stderr, "the MPS limit of 1968Mi")

				n.Must("mpshare", "drain", "--timeout", "0s", "--force")
				assert.Empty(t, driverState(t, n).Holders)
				awaitNoOwnServers(t, n)
			})
		})
	}
}

func TestAServerShareIsRefusedWhereItCannotWork(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		pod := askingPod(n, "own", "memory=2Gi", ownServer)
		_, err := pod.TryCreate(harness.Container{Mounts: []harness.Mount{{From: t.TempDir(), To: "/tmp", ReadOnly: true}}})
		harness.RequireRefused(t, err, refusal.InvalidRequest, "read-only volume at /tmp")

		n.Fault("mode-refused")
		_, err = pod.TryRun(harness.Container{})
		harness.RequireRefused(t, err, refusal.NotReady, "refused to leave EXCLUSIVE_PROCESS")

		n.Must("gpusim", "clear")
		n.Until("the mode has been lifted", func() bool { return !n.Status().GPUs[0].Exclusive })
		app := pod.Run(harness.Container{Mounts: []harness.Mount{{From: t.TempDir(), To: "/tmp"}}})
		assert.Contains(t, app.Must("sh", "-c", "env -i $(which gpu-client)"), "mps=true")
	})
}
