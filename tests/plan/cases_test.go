package plan

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/nodefile"
	"mpshare.dev/mpshare/internal/plan"
)

// outcomes plans a manifest, and sums up each container as "pod/container [GPUs] ceiling limit" or
// "pod/container reason".
func outcomes(t *testing.T, nodeName, manifest string) []string {
	nodeFile := "../nodes/" + nodeName + ".yaml"
	n, err := nodefile.Load(nodeFile)
	require.NoError(t, err)
	cmd := exec.Command("mpshare", "plan", "--node", nodeFile, "-o", "json", "-")
	cmd.Stdin = strings.NewReader(manifest)
	out, runErr := cmd.Output()
	var report plan.Report
	require.NoError(t, json.Unmarshal(out, &report))
	var lines []string
	status := 0
	for _, c := range report.Containers {
		if !c.Granted {
			lines, status = append(lines, fmt.Sprintf("%s/%s %s", c.Pod, c.Container, c.Reason)), 1
			continue
		}
		var indexes []int
		for _, uuid := range c.GPUs {
			indexes = append(indexes, slices.IndexFunc(n.GPUs, func(g node.GPU) bool { return g.UUID == uuid }))
		}
		lines = append(lines, fmt.Sprintf("%s/%s %v %s %s", c.Pod, c.Container, indexes,
			c.Env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"], c.Env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"]))
	}
	require.Equal(t, status, exitStatus(runErr))
	return lines
}

// resnets is n granted replicas, and one more that is refused.
func resnets(n int, grant string) []string {
	var lines []string
	for i := range n {
		lines = append(lines, fmt.Sprintf("resnet-%d/app [0] %s", i, grant))
	}
	return append(lines, fmt.Sprintf("resnet-%d/app no-capacity", n))
}

func TestCasesGiveTheResultsAtTheirTops(t *testing.T) {
	twoAndTwo := []string{"gpu-test/task-one [0 1] 100 0=47360M", "gpu-test/task-two [2 3] 100 0=47360M"}
	untested, err := filepath.Glob("../cases/*.yaml")
	require.NoError(t, err)
	for _, tc := range []struct {
		file, node string
		// edits are pairs of old and new text, for the variants that a case's top names.
		edits, want []string
	}{
		{"all-gpus", "l4x4", nil, []string{"burn-in/app [0 1 2 3] 100 0=22906M,1=22906M,2=22906M,3=22906M", "late/app no-capacity"}},
		{"many-small-shares", "a16", nil, resnets(6, "20 0=2538M")},
		{"many-small-shares", "t4", []string{"1/6", "1/22", "replicas: 7", "replicas: 23"}, resnets(22, "5 0=692M")},
		{"many-small-shares", "a30", []string{"1/6", "1/31", "replicas: 7", "replicas: 32"}, resnets(31, "4 0=788M")},
		{"two-and-two", "h100-mig", nil, twoAndTwo},
		{"two-and-two", "h100-mig", []string{"  annotations:\n", "  annotations:\n    mpshare.dev/task-two.model: H100 NVL\n"}, twoAndTwo},
		{"two-and-two", "h100-mig", []string{`task-one.gpus: "2"`, `task-one.gpus: "4"`, "mpshare.dev/task-two.", "# "},
			[]string{"gpu-test/task-one [0 1 2 3] 100 0=47360M"}},
		{"two-halves", "rtx4090", nil, []string{"triton-0/app [0] 50 0=12218M", "triton-1/app [0] 50 0=12218M"}},
		{"unequal-shares", "t4", nil, []string{"big/app [0] 66 0=10154M", "small/app [0] 33 0=5077M"}},
		{"whole-gpu", "rtx2080ti", nil, []string{"solo/app [0] 100 0=11136M"}},
	} {
		path := "../cases/" + tc.file + ".yaml"
		untested = slices.DeleteFunc(untested, func(other string) bool { return other == path })
		t.Run(tc.file+"/"+tc.node, func(t *testing.T) {
			data, err := os.ReadFile(path)
			require.NoError(t, err)
			require.Equal(t, tc.want, outcomes(t, tc.node, strings.NewReplacer(tc.edits...).Replace(string(data))))
		})
	}
	require.Empty(t, untested)
}
