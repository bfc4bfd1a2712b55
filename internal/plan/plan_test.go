package plan

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/manifest"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/nodefile"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/refusal"
)

const pod = "kind: Pod\nmetadata: {name: p%d, annotations: {mpshare.dev/memory: %s}}\nspec: {containers: [{name: app}]}\n---\n"

func loadNode(t testing.TB, name string) node.Node {
	n, err := nodefile.Load("../../tests/nodes/" + name + ".yaml")
	require.NoError(t, err)
	return n
}

func admit(t testing.TB, text string, cfg config.Config, n *Node) Result {
	objects, err := manifest.Parse("pods.yaml", []byte(text))
	require.NoError(t, err)
	return Admit(objects, cfg, n)
}

func TestALiveNodeKeepsItsBookingsUnderAnotherConfig(t *testing.T) {
	cfg := config.Default()
	status := api.Status{Driver: "550.1", GPUs: []api.GPUStatus{{GPU: placement.Layout(loadNode(t, "t4"), cfg)[0]}}}
	status.GPUs[0].Booked = booking.Load{Memory: 14336, Shares: 1}
	text := fmt.Sprintf(pod, 0, "1Gi")
	require.ErrorContains(t, admit(t, text, cfg, LiveNode(status)).Entries[0].Refused, "the most free is 896Mi")

	cfg.ReserveMemory = 0
	live := LiveNode(status)
	live.Reconfigure(cfg)
	result := admit(t, text+text, cfg, live)
	require.Nil(t, result.Entries[0].Refused)
	require.ErrorContains(t, result.Entries[1].Refused, "the most free is 0Mi")
}

func TestALiveNodeWithNoGPUsGivesItsProblem(t *testing.T) {
	problem := refusal.New(refusal.Draining, "the node is drained")
	result := admit(t, fmt.Sprintf(pod+pod, 0, "1Gi", 1, "junk"), config.Default(), LiveNode(api.Status{Problem: problem.Error()}))
	require.Equal(t, problem, result.Entries[0].Refused)
	require.Equal(t, refusal.InvalidRequest, result.Entries[1].Refused.Reason)
}

func TestAtMost64ContainersTakeThePodsShare(t *testing.T) {
	for n, wantRefused := range map[int]bool{64: false, 65: true} {
		var containers []string
		for i := range n {
			containers = append(containers, fmt.Sprintf("{name: c%d}", i))
		}
		text := strings.Replace(fmt.Sprintf(pod, 0, "1Gi"), "{name: app}", strings.Join(containers, ","), 1)
		result := admit(t, text, config.Default(), nil)
		require.Len(t, result.Entries, n)
		require.Equal(t, wantRefused, result.AnyRefused())
	}
}

func FuzzManifests(f *testing.F) {
	files, err := filepath.Glob("../../tests/cases/*.yaml")
	require.NoError(f, err)
	require.NotEmpty(f, files)
	for _, file := range files {
		data, err := os.ReadFile(file)
		require.NoError(f, err)
		f.Add(data)
	}
	f.Add([]byte(`{"kind":"PodList","items":[{"metadata":{"annotations":{"mpshare.dev/a.memory":"1Gi","gpu-memory":"1"}},` +
		`"spec":{"initContainers":[{"name":"a"}]}}]}`))
	f.Add([]byte("x: &x {mpshare.dev/fraction: 1/3, mpshare.dev/gpus: '2'}\n" +
		"kind: Pod\nmetadata: {annotations: {<<: *x}}\nspec: {containers: [{name: a}]}"))
	cfg, mixed := config.Default(), loadNode(f, "mixed")
	f.Fuzz(func(t *testing.T, data []byte) {
		objects, err := manifest.Parse("pods.yaml", data)
		if err != nil {
			return
		}
		n := EmptyNode(mixed, cfg)
		result := Admit(objects, cfg, n)
		for _, entry := range result.Entries {
			require.NotEqual(t, entry.Refused == nil, entry.Share == nil)
		}
		require.NotRegexp(t, `[\x00-\x1f]`, strings.Join(result.Warnings, ""))
		for _, gpu := range n.GPUs {
			require.LessOrEqual(t, gpu.Booked.Memory, gpu.Usable)
		}
	})
}

// planning reads, admits and prints separate pods. Most find the node full, which costs the most.
func planning(t testing.TB, pods int) func() {
	cfg, h100s := config.Default(), loadNode(t, "h100x8")
	var text strings.Builder
	for i := range pods {
		fmt.Fprintf(&text, pod, i, fmt.Sprint(8+i%8, "Gi"))
	}
	return func() {
		result := admit(t, text.String(), cfg, EmptyNode(h100s, cfg))
		_, err := json.Marshal(result.Report())
		require.NoError(t, err)
		require.Len(t, result.Entries, pods)
	}
}

func TestWorkGrowsWithThePodsAndNoFaster(t *testing.T) {
	require.Less(t, testing.AllocsPerRun(1, planning(t, 2500)), 6*testing.AllocsPerRun(1, planning(t, 500)))
}

// BenchmarkPlan takes turns between 1,000 pods and 10,000, and reports the ratios.
func BenchmarkPlan(b *testing.B) {
	plans := []func(){planning(b, 1000), planning(b, 10_000)}
	var seconds, allocated [2]float64
	for b.Loop() {
		for i, plan := range plans {
			var before, after runtime.MemStats
			runtime.GC() // Neither pays for the other's garbage.
			runtime.ReadMemStats(&before)
			began := time.Now()
			plan()
			seconds[i] += time.Since(began).Seconds()
			runtime.ReadMemStats(&after)
			allocated[i] += float64(after.TotalAlloc - before.TotalAlloc)
		}
	}
	b.ReportMetric(seconds[1]/seconds[0], "time-ratio")
	b.ReportMetric(allocated[1]/allocated[0], "memory-ratio")
}

func TestALiveShareWithNoCeilingIsNamed(t *testing.T) {
	cfg := config.Default()
	gpu := placement.Layout(loadNode(t, "t4"), cfg)[0]
	status := api.Status{Driver: "550.1", GPUs: []api.GPUStatus{{GPU: gpu}}}
	for _, held := range []api.ShareStatus{
		{Pod: "apart", Ceiling: 100, Isolation: booking.IsolationServer}, {Pod: "capped", Compute: 10, Ceiling: 10},
		{Pod: "lowered", Ceiling: 54, CeilingLoweredFrom: 100},
	} {
		held.Kind, held.GPUs = api.KindProcess, []string{gpu.UUID}
		status.Shares = append(status.Shares, held)
	}
	warnings := admit(t, fmt.Sprintf(pod, 0, `1Gi, mpshare.dev/compute: "25"`), cfg, LiveNode(status)).Warnings
	require.Len(t, warnings, 1)
	require.Contains(t, warnings[0], `with process "lowered", which has no ceiling`)
}
