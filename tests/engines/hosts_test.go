//go:build node

package engines

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

func TestDockerRestoresAContainerBeforeTheDriverHasLoaded(t *testing.T) {
	t.Parallel()
	harness.Run(t, harness.Options{Engines: true}, func(t *testing.T, n *harness.Node) {
		always := withFlags(quarter(), "--restart", "always", "--read-only", "--user", "1000")
		always.command = []string{"sh", "-c", "trap 'exit 0' TERM; echo started with $MPSHARE_GRANTED_MEMORY.; sleep inf & wait"}
		app, stopped := run(t, n, docker, always), run(t, n, docker, always)
		plain := run(t, n, docker, withFlags(task{}, "--restart", "always"))
		n.Must("docker", "update", "--restart", "unless-stopped", stopped.name)
		n.Must("docker", "stop", stopped.name)

		n.Stop(harness.Dockerd)
		n.Must("mpshare", "drain")
		n.Fault("not-loaded")
		n.Until("the drain is undone", func() bool { return n.Exec("mpshare", "drain", "--undo").Code == 0 })
		const reason = "kernel driver is not loaded"
		n.Until("mpsd finds no driver", func() bool { return strings.Contains(n.Status().Problem, reason) })
		n.Start(harness.Dockerd)

		t.Log("Docker boots, and the container's log says why it waits")
		awaitDocker(n)
		plain.pid()
		logs := func() string { return n.Exec("docker", "logs", app.name).Output() }
		n.Until("it has been refused twice", func() bool { return strings.Count(logs(), reason) >= 2 })

		t.Log("a person is told at once")
		assert.Contains(t, refusalOf(t, n, docker, always), reason)
		assert.Contains(t, n.Exec("docker", "start", stopped.name).Stderr, reason)

		n.Must("gpusim", "clear")
		n.Until("it has started again", func() bool { return strings.Count(logs(), "started with") == 2 })
		assert.Equal(t, 2, strings.Count(logs(), "started with 4096."), "its command never ran without the share")
		require.Contains(t, app.exec("gpu-client", "--alloc", "3Gi").Stdout, "mps=true")
		assert.Contains(t, app.exec("gpu-client", "--alloc", "5Gi").Output(), "OUT_OF_MEMORY")
		assert.Len(t, n.Status().Shares, 1)
	})
}

// With no CDI spec on the node, mpsd makes one that has NVIDIA's hooks.
func TestPodmanRunsNVIDIAsHooksInAUserNamespace(t *testing.T) {
	t.Parallel()
	harness.Run(t, harness.Options{Engines: true, CDI: "none"}, func(t *testing.T, n *harness.Node) {
		// The container's root must be able to run the hooks, which it may not where the checkout is.
		n.Must("cp", harness.Path("bin/mpshare-hook"), harness.Path("bin/mpshare-cdi-hook"), "/usr/local/lib")
		n.Stop(harness.MPSD)
		require.NoError(t, exec.Command("mpsd", "-hook-dir", "/usr/local/lib").Start()) // It ends with the node.
		n.AwaitReady()
		link(t, "/usr/local/lib/mpshare-hook", nodeWrapper)
		installPrecreate(t)
		link(t, "/usr/local/lib/mpshare-hook", hookProgram)
		requireShare := func(e cli) {
			app := run(t, n, e, withFlags(quarter(), "--uidmap", "0:100000:65536"))
			assert.Contains(t, app.exec("cat", "/proc/self/uid_map").Stdout, "100000")
			assert.Contains(t, app.exec("sh", "-c", "ls /usr/lib/*/libcuda.so").Stdout, "libcuda.so", "a link that a hook makes")
			withGrant := app.exec("sh", "-c", `env $(tr '\0' '\n' </proc/1/environ | grep ^CUDA_) gpu-client --alloc 3Gi`)
			assert.Contains(t, withGrant.Stdout, "mps=true", withGrant)
			e.remove(n, app.name)
			n.AwaitHolders()
		}
		requireShare(cli{"podman", "runc"})
		n.Must("rm", "/etc/containers/oci/hooks.d/mpshare.json")
		requireShare(podman)
	})
}
