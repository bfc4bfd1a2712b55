//go:build node

package e2e

import (
	"os"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
)

func TestNamesStayText(t *testing.T) {
	const (
		// Each has a quote, a newline and an escape code. A process's name has room for 15 bytes.
		pod     = "pod\"} 1\nFORGED\x1b[9m\a\x7f\u009b\u202e\\"
		process = "\"\nFORGED\x1b[9m"
		run     = "run" + process + "\xff"
		// YAML needs no quotes for the first of these. Both are the same text once they are cleaned.
		override, spelledOut = "a\u202eb", `a\u202eb`
	)
	assertText := func(t assert.TestingT, where, output string) {
		for _, control := range []string{"\nFORGED", "\x1b[9m", "\a", "\x7f", "\u009b", "\u202e"} {
			assert.NotContains(t, output, control, where)
		}
	}
	onNode(t, harness.Options{GPUs: "l4x4", Config: "enforcement: strict"}, func(t *testing.T, n *harness.Node) {
		installHostClient(n)
		program := "/usr/local/bin/" + process
		require.NoError(t, os.Link("/usr/local/bin/gpu-client", program))

		// One process keeps a GPU out of the pool, one is outside any share, and one is ended.
		withoutMpshare(n, func() { startHostJob(t, n, program, "--device", "3", "--hold", "inf").await("allocated=") })
		startHostJob(t, n, program, "--graphics", "--alloc", "1Gi", "--hold", "inf").await("allocated=")
		mounts := []harness.Mount{{From: "/usr/local/bin", To: "/host"}}
		app := askingPod(n, pod, "memory=1Gi").RunEventually(harness.Container{Mounts: mounts})
		app.Exec("env", "-u", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "/host/"+process, "--alloc", "2Gi", "--hold", "inf")
		app.AwaitLog("mpshare: overrun: ")
		startHostJob(t, n, "mpshare", "run", "--memory=1Gi", "--name", run, "gpu-client", "--hold", "inf").await("allocated=")
		for _, name := range []string{override, spelledOut} {
			askingPod(n, name, "memory=1Gi").RunEventually(harness.Container{})
		}
		refused := n.Exec("mpshare", "run", "--memory=400Gi", "--name", run, "true")
		awaitDiagnosis(n, 0, "gpu-in-use", "process-outside-shares")

		top := startOnTerminal(t, n, "mpshare", "top")
		top.await("FORGED")
		top.press(t, "q")
		top.end()
		for where, output := range map[string]string{
			"status":          n.Must("mpshare", "status"),
			"top, piped":      n.Must("mpshare", "top"),
			"top":             top.printed(),
			"doctor":          n.Must("mpshare", "doctor"),
			"mpsd's log":      n.Log(harness.MPSD),
			"container's log": app.Logs(),
		} {
			assert.Contains(t, output, "FORGED", where)
			assertText(t, where, output)
		}
		assertText(t, "the plugin's log", n.Log(harness.Plugin))
		assert.Contains(t, refused.Stderr, "no-such-gpu")
		assertText(t, "a refusal", refused.Stderr)

		for _, format := range []string{"json", "yaml"} {
			var status api.Status
			data := n.Must("mpshare", "status", "-o", format)
			assertText(t, "status -o "+format, data)
			assertText(t, "doctor -o "+format, n.Must("mpshare", "doctor", "-o", format))
			require.NoError(t, yaml.Unmarshal([]byte(data), &status))
			for _, name := range []string{pod, override, spelledOut} {
				assert.Len(t, shareOf(status, name).GPUs, 1, "%s: %q", format, name)
			}
		}

		_, scrape := httpGet(t, mpsdURL+"/metrics")
		assertText(t, "/metrics", scrape)
		parser := expfmt.NewTextParser(model.UTF8Validation)
		families, err := parser.TextToMetricFamilies(strings.NewReader(scrape))
		require.NoError(t, err)
		var names []string
		for _, metric := range families["mpshare_share_memory_booked_bytes"].GetMetric() {
			for _, label := range metric.GetLabel() {
				if label.GetName() == "pod" {
					names = append(names, label.GetValue())
				}
			}
		}
		assert.ElementsMatch(t, []string{
			`pod"} 1\nFORGED\x1b[9m\a\x7f\u009b\u202e\`, `run"\nFORGED\x1b[9m` + "\ufffd", spelledOut, spelledOut,
		}, names)
	})
}
