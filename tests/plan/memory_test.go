package plan

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"mpshare.dev/mpshare/internal/text/printable"
)

const listedPod = `apiVersion: v1
kind: Pod
metadata:
  annotations: {mpshare.dev/memory: 1Gi}
  labels: {app: web, tier: serving}
  name: web-NUMBER
  namespace: default
spec:
  containers:
  - env: [{name: MODEL, value: small}, {name: PORT, value: "80"}]
    image: example/app
    name: app
    ports: [{containerPort: 80, protocol: TCP}]
    resources: {limits: {cpu: "1", memory: 1Gi}}
  tolerations:
  - {effect: NoExecute, key: node.kubernetes.io/not-ready, operator: Exists, tolerationSeconds: 300}
  - {effect: NoExecute, key: node.kubernetes.io/unreachable, operator: Exists, tolerationSeconds: 300}
status:
  conditions:
  - {lastProbeTime: null, status: "True", type: Initialized}
  - {lastProbeTime: null, status: "True", type: Ready}
  - {lastProbeTime: null, status: "True", type: ContainersReady}
  - {lastProbeTime: null, status: "True", type: PodScheduled}
  phase: Running
`

// layout is how a file holds its pods.
type layout struct{ head, pod, between, tail string }

func layouts(t testing.TB, format string) (documents, list layout) {
	var pod map[string]any
	require.NoError(t, yaml.Unmarshal([]byte(listedPod), &pod))
	if format == "json" {
		text, err := printable.JSON(pod)
		require.NoError(t, err)
		return layout{pod: string(text)}, layout{`{"apiVersion": "v1", "items": [`, string(text), ",", `], "kind": "List"}`}
	}
	text, err := printable.YAML(pod)
	require.NoError(t, err)
	item := "- " + strings.ReplaceAll(strings.TrimSpace(string(text)), "\n", "\n  ") + "\n"
	return layout{pod: string(text), between: "---\n"}, layout{"apiVersion: v1\nitems:\n", item, "", "kind: List\n"}
}

// plan returns the peak resident memory of a plan for so many pods, and a digest of its output.
// A child's peak starts at its parent's, so this process holds neither the input nor the output.
func (l layout) plan(t testing.TB, pods int) (peakMiB float64, digest []byte) {
	file, err := os.Create(filepath.Join(t.TempDir(), "pods"))
	require.NoError(t, err)
	out, before := bufio.NewWriter(file), l.head
	for i := range pods {
		fmt.Fprint(out, before, strings.Replace(l.pod, "NUMBER", fmt.Sprint(i), 1))
		before = l.between
	}
	fmt.Fprint(out, l.tail)
	require.NoError(t, out.Flush())
	require.NoError(t, file.Close())

	output := sha256.New()
	cmd := exec.CommandContext(t.Context(), "mpshare", "plan", "--lint", "-o", "json", file.Name())
	cmd.Stdout, cmd.Stderr = output, os.Stderr
	require.NoError(t, cmd.Run())
	return float64(cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss) / 1024, output.Sum(nil)
}

func comparePeaks(t testing.TB, format string, listMiB int) (asDocuments, asList float64) {
	documents, list := layouts(t, format)
	pods := listMiB << 20 / len(list.pod)
	asDocuments, want := documents.plan(t, pods)
	asList, got := list.plan(t, pods)
	require.Equal(t, want, got, "the plans differ")
	require.LessOrEqual(t, asList, 2*asDocuments, "peak memory in MiB")
	return asDocuments, asList
}

func TestAListTakesAtMostTwiceTheMemoryOfDocuments(t *testing.T) {
	for _, format := range []string{"yaml", "json"} {
		t.Run(format, func(t *testing.T) { comparePeaks(t, format, 8) })
	}
}

func BenchmarkListMemory(b *testing.B) {
	for _, format := range []string{"yaml", "json"} {
		b.Run(format, func(b *testing.B) {
			for b.Loop() {
				asDocuments, asList := comparePeaks(b, format, 54)
				b.ReportMetric(asDocuments, "documents-peak-MiB")
				b.ReportMetric(asList, "list-peak-MiB")
			}
		})
	}
}
