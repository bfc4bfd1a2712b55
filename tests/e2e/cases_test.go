//go:build node

package e2e

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/plan"
	"mpshare.dev/mpshare/tests/harness"
)

// planned returns what `mpshare plan` predicts for a manifest on this node as it is now.
func planned(t *testing.T, n *harness.Node, manifest string, flags ...string) []plan.ContainerReport {
	t.Helper()
	result := n.Exec("mpshare", slices.Concat([]string{"plan", "-o", "json", manifest}, flags)...)
	var report plan.Report
	require.NoError(t, json.Unmarshal([]byte(result.Stdout), &report), result)
	return report.Containers
}

// requireAsPlanned runs a manifest, and checks each container against the plan. It returns those that run.
func requireAsPlanned(t *testing.T, n *harness.Node, manifest string, want []plan.ContainerReport) (running []*harness.Instance) {
	t.Helper()
	pods := n.Apply(manifest)
	for _, entry := range want {
		pod := pods[slices.IndexFunc(pods, func(pod harness.Applied) bool { return pod.Name == entry.Pod })]
		if !entry.Granted {
			harness.RequireRefused(t, pod.Err, entry.Reason)
			require.Empty(t, pod.Containers)
			continue
		}
		require.NoError(t, pod.Err)
		require.Subset(t, pod.Containers[entry.Container].InitEnv(), entry.Env, "%s/%s", entry.Pod, entry.Container)
		running = append(running, pod.Containers[entry.Container])
	}
	return running
}

// The plan's own results for these cases are checked, figure by figure, in tests/plan.
func TestCasesRunAsPlanned(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		file    string
		node    harness.Options
		edits   []string
		granted int
	}{
		{"all-gpus", harness.Options{GPUs: "l4x4"}, nil, 1},
		{"many-small-shares", harness.Options{GPUs: "a16"}, nil, 6},
		{"many-small-shares", harness.Options{GPUs: "t4"}, []string{"1/6", "1/22", "replicas: 7", "replicas: 23"}, 22},
		{"many-small-shares", harness.Options{GPUs: "a30"}, []string{"1/6", "1/31", "replicas: 7", "replicas: 32"}, 31},
		{"two-and-two", harness.Options{GPUs: "h100-mig"}, nil, 2},
		{"two-and-two", harness.Options{GPUs: "h100-mig"},
			[]string{"  annotations:\n", "  annotations:\n    mpshare.dev/task-two.model: H100 NVL\n"}, 2},
		{"two-and-two", harness.Options{GPUs: "h100-mig"},
			[]string{`task-one.gpus: "2"`, `task-one.gpus: "4"`, "mpshare.dev/task-two.", "# "}, 1},
		{"two-halves", harness.Options{GPUs: "rtx4090", Layout: "talos"}, nil, 2},
		{"two-halves", harness.Options{GPUs: "rtx4090", Layout: "talos-1.12"}, nil, 2},
		{"unequal-shares", harness.Options{GPUs: "t4"}, nil, 2},
		{"whole-gpu", harness.Options{GPUs: "rtx2080ti"}, nil, 1},
	} {
		t.Run(tc.file+" on "+tc.node.GPUs, func(t *testing.T) {
			onNode(t, tc.node, func(t *testing.T, n *harness.Node) {
				const manifest = "/run/case.yaml"
				text := strings.NewReplacer(tc.edits...).Replace(n.Must("cat", harness.Path("tests/cases", tc.file+".yaml")))
				require.NoError(t, os.WriteFile(manifest, []byte(text), 0o644))
				want := planned(t, n, manifest, "--node", harness.Path("tests/nodes", tc.node.GPUs+".yaml"))
				require.NoError(t, os.WriteFile("/run/node.yaml", []byte(n.Must("mpshare", "gpus", "-o", "yaml")), 0o644))
				require.Equal(t, want, planned(t, n, manifest, "--node", "/run/node.yaml"), "on the node file that the node prints")

				running := requireAsPlanned(t, n, manifest, want)
				require.Len(t, running, tc.granted)
				for _, app := range running {
					app.Spawn("gpu-client --alloc 256Mi --hold inf")
				}
				for _, app := range running {
					app.AwaitLog("mps=true")
				}
			})
		})
	}
}

func TestPlanAgreesWithALiveNode(t *testing.T) {
	t.Parallel()
	for seed, node := range []harness.Options{
		{GPUs: "mixed"},
		{GPUs: "l4x4", Config: "placement: spread\npools: per-gpu\nnamespaces: {default: {memory: 40Gi}}"},
		{GPUs: "h100-mig", Config: "computeOvercommit: 1.5"},
	} {
		t.Run(node.GPUs, func(t *testing.T) {
			onNode(t, node, func(t *testing.T, n *harness.Node) {
				random := rand.New(rand.NewPCG(uint64(seed), 1))
				var granted, refused int
				for round := range 4 {
					const manifest = "/run/pods.yaml"
					require.NoError(t, os.WriteFile(manifest, []byte(randomPods(random, round)), 0o644))
					want := planned(t, n, manifest)
					running := requireAsPlanned(t, n, manifest, want)
					granted, refused = granted+len(running), refused+len(want)-len(running)
					for _, app := range running {
						if random.IntN(2) == 0 {
							app.Pod.Stop()
						}
					}
				}
				assert.Positive(t, granted)
				assert.Positive(t, refused)
			})
		})
	}
}

func randomPods(random *rand.Rand, round int) string {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	var manifest strings.Builder
	for pod := range 5 {
		annotations := map[string]string{}
		for _, prefix := range strings.Split(pick("", "", "a.", ",b.", "a.,b."), ",") {
			for pair := range strings.FieldsSeq(pick("memory=2Gi", "memory=9G compute=60", "memory=40%", "fraction=1/3", "fraction=1",
				"memory=100Mi") +
				pick("", "", "", " gpus=2", " gpus=all", " model=A100,L4", " priority=low")) {
				key, value, _ := strings.Cut(pair, "=")
				annotations["mpshare.dev/"+prefix+key] = value
			}
		}
		encoded, _ := json.Marshal(annotations)
		fmt.Fprintf(&manifest, "---\n{apiVersion: v1, kind: Pod, metadata: {name: pod-%d-%d, annotations: %s},\n"+
			" spec: {containers: [{name: a, image: %[4]q}, {name: b, image: %[4]q}]}}\n", round, pod, encoded, harness.WorkloadImage)
	}
	return strings.TrimPrefix(manifest.String(), "---\n")
}
