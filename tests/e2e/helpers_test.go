//go:build node

package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
	"mpshare.dev/mpshare/tests/simulator"
)

// onNode runs a test, in parallel with the others, on a node of its own.
func onNode(t *testing.T, options harness.Options, body func(t *testing.T, n *harness.Node)) {
	t.Helper()
	t.Parallel()
	harness.Run(t, options, body)
}

func askingPod(n *harness.Node, name string, pairs ...string) *harness.Sandbox {
	return n.RunPod(harness.Pod{Name: name, Annotations: harness.Ask(pairs...)})
}

// runClient runs a container whose first process holds memory on its GPU.
func runClient(pod *harness.Sandbox, alloc string, flags ...string) *harness.Instance {
	app := pod.Run(harness.Container{Command: append([]string{"gpu-client", "--alloc", alloc, "--hold", "inf"}, flags...)})
	app.AwaitLog("allocated=")
	return app
}

// spawnClient leaves a command running in a container, and waits until it has allocated.
func spawnClient(n *harness.Node, app *harness.Instance, command string) {
	before := strings.Count(app.Logs(), "allocated=")
	app.Spawn(command + " --hold inf")
	n.Until("the client has allocated", func() bool { return strings.Count(app.Logs(), "allocated=") > before })
}

// hostClient leaves a client running outside any container, and returns how to end it.
func hostClient(t *testing.T, n *harness.Node, args ...string) (pid int, end func()) {
	t.Helper()
	client := exec.CommandContext(t.Context(), harness.Path("bin/simulator/gpu-client"), append(args, "--hold", "inf")...)
	output, err := client.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, client.Start())
	_, err = bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err, "the host's client ended before it had allocated")
	require.Positive(t, memoryOf(t, n, client.Process.Pid))
	return client.Process.Pid, func() {
		require.NoError(t, client.Process.Kill())
		require.Error(t, client.Wait())
	}
}

func driverState(t *testing.T, n *harness.Node) (state simulator.Status) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(n.Must("gpusim", "status")), &state))
	return state
}

// memoryOf is what the simulated driver says that a process holds.
func memoryOf(t *testing.T, n *harness.Node, pid int) (memory int64) {
	t.Helper()
	for _, gpu := range driverState(t, n).GPUs {
		for _, process := range gpu.Processes {
			if process.PID == pid {
				memory += process.MemoryMiB
			}
		}
	}
	return memory
}

func computeModes(t *testing.T, n *harness.Node) (modes []string) {
	t.Helper()
	for _, gpu := range driverState(t, n).GPUs {
		modes = append(modes, gpu.ComputeMode)
	}
	return modes
}

// requireUninterrupted checks that a client is still the process that it was, with its memory.
func requireUninterrupted(t *testing.T, n *harness.Node, app *harness.Instance) {
	t.Helper()
	require.True(t, app.Running(), app.Logs())
	require.Positive(t, memoryOf(t, n, app.PID()))
}

// awaitRefusal creates a container until it is refused for this reason, with these words.
func awaitRefusal(n *harness.Node, pod func() *harness.Sandbox, reason refusal.Reason, words ...string) {
	n.Eventually(func(c *assert.CollectT) {
		sandbox := pod()
		defer sandbox.Remove()
		_, err := sandbox.TryCreate(harness.Container{})
		for _, word := range append(words, fmt.Sprintf("mpshare: %s: ", reason)) {
			assert.ErrorContains(c, err, word)
		}
	})
}

func smallPods(n *harness.Node, pairs ...string) func() *harness.Sandbox {
	return func() *harness.Sandbox { return askingPod(n, "", append(pairs, "memory=1Gi")...) }
}

func shareOf(status api.Status, pod string) api.ShareStatus {
	if i := slices.IndexFunc(status.Shares, func(share api.ShareStatus) bool { return share.Pod == pod }); i >= 0 {
		return status.Shares[i]
	}
	return api.ShareStatus{}
}

func grantedGPUs(app *harness.Instance) string { return app.InitEnv()["MPSHARE_GRANTED_GPUS"] }

func signal(t *testing.T, pid int, sig syscall.Signal) {
	t.Helper()
	require.Positive(t, pid)
	require.NoError(t, syscall.Kill(pid, sig))
}
