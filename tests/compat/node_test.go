//go:build compat

package compat

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

// node is a test node with Kubernetes and the engines, whose programs can be replaced.
type node struct {
	*harness.Node
	t       *testing.T
	release tree
	// bin has the installed programs, and comes first in PATH.
	bin            string
	webhookAddress string
}

func onNodeOfRelease(t *testing.T, body func(n node)) {
	release, bin := lastRelease(t), t.TempDir()
	release.install(t, bin)
	options := harness.Options{GPUs: "l4x4", Config: "enforcement: strict\n", Bin: bin, Kubernetes: true, Engines: true}
	harness.Run(t, options, func(t *testing.T, on *harness.Node) {
		mpsd, err := exec.LookPath("mpsd")
		require.NoError(t, err)
		n := node{Node: on, t: t, release: release, bin: filepath.Dir(mpsd)}
		n.Must("ln", "-sfn", filepath.Join(n.bin, "mpshare-runtime"), "/run/testnode/mpshare-runtime")
		n.installChart(release)
		// There is no kube-proxy, so the webhook takes its Service's address.
		ip := n.Must("kubectl", "--namespace=mpshare", "get", "service", "mpshare-webhook", "-o", "jsonpath={.spec.clusterIP}")
		n.Must("busybox", "ip", "addr", "add", ip+"/32", "dev", "lo")
		n.webhookAddress = ip + ":9443"
		body(n)
	})
}

// install replaces the programs in a folder as a package manager does: each in one step, and then those that have no successor go.
func (tr tree) install(t *testing.T, dir string) {
	t.Helper()
	programs := tr.programs(t)
	for _, program := range programs {
		tr.tool(t, "cp", "--no-dereference", tr.path("bin", program), filepath.Join(dir, "new"))
		require.NoError(t, os.Rename(filepath.Join(dir, "new"), filepath.Join(dir, program)))
	}
	for _, program := range missing(strings.Fields(tr.tool(t, "ls", dir)), programs) {
		require.NoError(t, os.Remove(filepath.Join(dir, program)))
	}
}

// installChart installs all of the chart but its pods: no node has its label, and the webhook has no replica.
func (n node) installChart(tr tree) {
	n.t.Helper()
	n.Must("helm", "upgrade", "--install", "mpshare", tr.path("configs/helm/mpshare"), "--namespace=mpshare", "--create-namespace",
		"--set=scheduler.enabled=true,scheduler.webhook.replicas=0")
}

func (n node) create(manifests string, flags ...string) harness.Result {
	n.t.Helper()
	return n.ExecInput(manifests, "kubectl", append([]string{"create", "--validate=false", "-f", "-"}, flags...)...)
}

// replaceWith upgrades or rolls back to a tree.
func (n node) replaceWith(tr tree) {
	n.t.Helper()
	tr.install(n.t, n.bin)
	n.installChart(tr)
	n.Restart(harness.MPSD)
	n.Restart(harness.Plugin)
}

// startDRA starts the installed mpshare-dra's two parts, with the release's flags, and returns how to stop them.
func (n node) startDRA() (stop func()) {
	n.t.Helper()
	log, err := os.OpenFile("/var/log/mpshare-dra.log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	require.NoError(n.t, err)
	defer log.Close()
	parts := []*exec.Cmd{
		exec.Command("mpshare-dra", "node", "-node=testnode"),
		exec.Command("mpshare-dra", "webhook", "-address="+n.webhookAddress,
			"-secret=mpshare-webhook", "-namespace=mpshare", "-configuration=mpshare-mpshare-webhook"),
	}
	for _, part := range parts {
		part.Stdout, part.Stderr = log, log
		require.NoError(n.t, part.Start())
	}
	n.Until("the webhook answers", func() bool {
		probe := n.create(annotatedPod("probe", ""), "--dry-run=server", "--output=json")
		return strings.Contains(probe.Stdout, "resourceClaimTemplateName")
	})
	return func() {
		for _, part := range parts {
			require.NoError(n.t, part.Process.Signal(syscall.SIGTERM))
			require.NoError(n.t, part.Wait())
		}
	}
}
