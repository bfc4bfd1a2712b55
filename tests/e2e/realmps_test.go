//go:build node

package e2e

import (
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/tests/harness"
)

// With no GPU, NVIDIA's cuInit gives one of these, by whether it reached a daemon.
const (
	reachedDaemon = "805"
	foundNoDaemon = "100"
)

// NVIDIA's server can't start here, so mpsd would grant nothing on it. The container is granted on the
// simulator; then NVIDIA's programs take the simulator's place, and mpsd starts them as it would any others.
func TestNVIDIAsLibcudaReachesNVIDIAsDaemon(t *testing.T) {
	for branch, gpus := range map[string]string{"535": "rtx2080ti", "550": "rtx4090", "555": "rtx4090"} {
		t.Run(branch, func(t *testing.T) {
			onNode(t, harness.Options{GPUs: gpus}, func(t *testing.T, n *harness.Node) {
				nvidia := harness.Path(".tools/nvidia", branch)
				require.DirExists(t, nvidia, `run "make tools-nvidia"`)
				n.Must("mkdir", "/run/probe")
				n.Must("cp", "-L", nvidia+"/lib/libcuda.so.1", "/run/probe")
				n.Must("gcc", "-o", "/run/probe/cuinit", harness.Path("tests/contract/testdata/cuinit.c"), "/run/probe/libcuda.so.1")
				app := askingPod(n, "web", "memory=4Gi").Run(harness.Container{UID: 1000, Mounts: []harness.Mount{
					{From: "/run/probe", To: "/probe", ReadOnly: true}, {From: "/usr/lib/x86_64-linux-gnu", To: "/libc", ReadOnly: true},
				}})

				simulated := n.Status().Pools[0].DaemonPID
				n.Must("sh", "-c", "cp -L --remove-destination $0/bin/* /usr/bin && "+
					"cp -L --remove-destination $0/lib/libcuda.so.1 /usr/lib/x86_64-linux-gnu", nvidia)
				signal(t, simulated, syscall.SIGKILL)
				pool := n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
					assert.Contains(c, status.Problem, "no CUDA-capable device is detected")
				}).Pools[0]
				assert.Equal(t, branch == "555", pool.MultiUser)
				awaitRefusal(n, smallPods(n), refusal.NotReady, "failed to start")

				const cuInit = "/libc/ld-linux-x86-64.so.2 --library-path /probe:/libc /probe/cuinit"
				assert.Contains(t, app.Exec("sh", "-c", cuInit).Stdout, reachedDaemon)
				assert.Contains(t, app.Exec("sh", "-c", "env -u CUDA_MPS_PIPE_DIRECTORY "+cuInit).Stdout, foundNoDaemon)
				assert.NotContains(t, app.Must("ls", "/run/nvidia-mps/0"), "control_privileged")

				n.Kill(harness.MPSD)
				n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
					require.False(c, status.Starting)
					assert.Equal(c, pool.DaemonPID, status.Pools[0].DaemonPID, "it is adopted")
				})
				app.Pod.Remove()
				n.Must("mpshare", "drain")
				assert.NoDirExists(t, "/proc/"+strconv.Itoa(pool.DaemonPID))
			})
		})
	}
}
