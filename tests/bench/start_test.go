//go:build bench

package bench

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	nri "github.com/containerd/nri/pkg/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
)

func quarter() map[string]string { return harness.Ask("memory=4Gi", "compute=25") }

// saveEdits writes a real grant's edits, less its gate, to a file for the baseline plugin.
func saveEdits(t *testing.T, n *harness.Node) string {
	t.Helper()
	pod, sandbox := api.Holder{Kind: api.KindPod, ID: "sample"}, api.Sandbox{PID: os.Getpid()}
	grant, err := n.API.Book(t.Context(), api.BookRequest{Holder: pod, Sandbox: sandbox, Annotations: quarter(), Container: "app"})
	require.NoError(t, err)
	require.NoError(t, n.API.Release(t.Context(), api.ReleaseRequest{Holder: pod, Sandbox: sandbox}))
	edits := new(nri.ContainerAdjustment)
	for _, device := range grant.Devices {
		edits.AddCDIDevice(&nri.CDIDevice{Name: device})
	}
	for _, variable := range grant.Edits.Env {
		name, value, _ := strings.Cut(variable, "=")
		edits.AddEnv(name, value)
	}
	for _, mount := range grant.Edits.Mounts {
		edits.AddMount(&nri.Mount{Source: mount.HostPath, Destination: mount.ContainerPath, Type: mount.Type, Options: mount.Options})
	}
	data, err := proto.Marshal(edits)
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "edits")
	require.NoError(t, os.WriteFile(file, data, 0o600))
	return file
}

func TestPodStart(t *testing.T) {
	harness.Run(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		edits := saveEdits(t, n)
		baseline := exec.CommandContext(t.Context(), harness.Path("bin/baseline-plugin"), "-edits", edits, "-namespace", "constant")
		require.NoError(t, baseline.Start())
		t.Cleanup(func() { _ = baseline.Wait() })
		n.Eventually(func(c *assert.CollectT) { assert.Contains(c, n.Log(harness.Containerd), `50-baseline\" connected`) })

		starting := func(pod harness.Pod) operation {
			return func() time.Duration {
				var app *harness.Instance
				took := timed(func() { app = n.RunPod(pod).Run(harness.Container{}) })
				require.Contains(t, app.Spec().Process.Env, "MPSHARE_GRANTED_MEMORY=4096")
				app.Pod.Remove()
				return took
			}
		}
		start := compare(7, 60, starting(harness.Pod{Annotations: quarter()}), starting(harness.Pod{Namespace: "constant"}))
		figure("A pod's start, against no gate", "%v %s", start, target(start.ratio(), 1.1, "×"))
	})
}
