package request

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/refusal"
)

var sidecars = []string{"istio-*"}

// annotate reads annotations written as "memory=4Gi|app.gpus=2".
func annotate(keys string) map[string]string {
	annotations := map[string]string{"example.com/other": "1"}
	for pair := range strings.SplitSeq(keys, "|") {
		key, value, _ := strings.Cut(pair, "=")
		annotations[Prefix+key] = value
	}
	return annotations
}

func TestSpellingsWithOneMeaning(t *testing.T) {
	for _, tc := range []struct {
		want      Request
		spellings []string
	}{
		{Request{Memory: 4096, GPUs: 1}, []string{"memory=4Gi", "memory= 4 GiB\n", `memory="4Gi"`, "memory=4gi|priority=Normal|gpus=1"}},
		{Request{Part: Ratio{1, 4}, GPUs: 1}, []string{"memory=25%", "memory=25 %", "memory=25,0%"}},
		{Request{Part: Ratio{1, 4}, Compute: 25, HasCeiling: true, GPUs: 1}, []string{
			"fraction=0.25", "fraction=.25", "fraction=0,25", "fraction=0,250", "fraction=1/4", "fraction=2 / 8", "fraction=25%",
			"memory=25%|compute=25", "memory=25%|compute=25%", "memory=25%|compute=25.0",
		}},
		{Request{Part: Ratio{29, 100}, Compute: 29, HasCeiling: true, GPUs: 1}, []string{"fraction=0.29"}},
		{Request{Part: Ratio{333333333333333333, 1e18}, Compute: 33, HasCeiling: true, GPUs: 1},
			[]string{"fraction=0." + strings.Repeat("3", 30)}},
		{Request{Part: Ratio{1, 1}, Compute: 100, HasCeiling: true, LowPriority: true},
			[]string{"fraction=1|gpus=all|priority=low", "fraction=1.0|gpus= ALL|priority=LOW"}},
		{Request{Memory: 1024, GPUs: 1, Models: []string{"L4", "T4"}},
			[]string{"memory=1Gi|model=T4, L4", "memory=1Gi|model=L4,T4,", `memory=1Gi|model=["T4", "L4"]`}},
		{Request{Memory: 1024, GPUs: 2, UUIDs: []string{"GPU-a", "GPU-b"}},
			[]string{"memory=1Gi|uuid=GPU-b,GPU-a,", "memory=1Gi|uuid=gpu-A\nGPU-b GPU-a"}},
		{Request{Name: "app", Memory: 1024, GPUs: 1, UUIDs: []string{"MIG-a", "MIG-b"}},
			[]string{"app.memory=1Gi|app.uuid=MIG-a,MIG-b|app.gpus=1"}},
	} {
		for _, keys := range tc.spellings {
			pod, err := ParsePod(annotate(keys))
			require.NoError(t, err, keys)
			require.Equal(t, Pod{Requests: []Request{tc.want}}, pod, keys)
		}
	}
}

func TestABarSeparatesModels(t *testing.T) {
	pod, err := ParsePod(map[string]string{Prefix + "memory": "1Gi", Prefix + "model": "T4 | L4"})
	require.NoError(t, err)
	require.Equal(t, []string{"L4", "T4"}, pod.Requests[0].Models)
}

func TestRefusalsSayWhatToWrite(t *testing.T) {
	for keys, says := range map[string]string{
		"memory=4096":                          `mpshare: invalid-request: mpshare.dev/memory "4096" has no unit; write 4096Mi`,
		"memory=0.5":                           "or 50% for that part",
		"memory=0Gi":                           "more than 0",
		"memory=101%":                          "at most 100%",
		"memory=":                              "is empty",
		"memory=4Gi\x1b[2J\nx":                 `"4Gi\x1b[2J\nx"`,
		"memory=1Gi|compute=0.25":              "write 25",
		"memory=1Gi|compute=1/3":               "write 33",
		"memory=1Gi|compute=12.5":              "write 12",
		"memory=1Gi|compute=0":                 "drop it for no ceiling",
		"memory=1Gi|compute=101":               "1 to 100",
		"memory=1Gi|compute=50%%":              "1 to 100",
		"fraction=25":                          "write 25%",
		"fraction=1/0":                         "divides by zero",
		"fraction=NaN":                         "is not a number",
		"fraction=-0.5":                        "is negative",
		"fraction=0.5|memory=1Gi":              "sets both memory and compute",
		"fraction=0.5|compute=5":               "sets both memory and compute",
		"compute=25":                           "add mpshare.dev/memory or mpshare.dev/fraction",
		"memory=1Gi|app.compute=25":            "inherits nothing; add mpshare.dev/app.memory",
		"memory=1Gi|gpus=0":                    "a whole number from 1",
		"memory=1Gi|gpus=1,0":                  "uuid picks GPUs",
		"memory=1Gi|gpus=99999999999999999999": "a whole number from 1",
		"memory=1Gi|uuid=0":                    "not a UUID",
		"memory=1Gi|model=*":                   "names no model",
		"memory=1Gi|priority=high":             "normal or low",
		"memory=1Gi|containers=,":              "is empty",
		"memory=1Gi|app.containers=app":        "for the pod's share only",
		"memory=1Gi|containers=a|a.memory=1Gi": "drop one",
		"memroy=1Gi":                           `unknown key "mpshare.dev/memroy"; the nearest is mpshare.dev/memory`,
		"Memory=1Gi":                           "the nearest is mpshare.dev/memory",
		"gpu-memory=1Gi":                       "the nearest is mpshare.dev/memory",
		"app.gpu=1":                            "the nearest is mpshare.dev/app.gpus",
		"memory.app=1Gi":                       "the nearest is mpshare.dev/app.memory",
		"My_App.memory=1Gi":                    "the nearest is mpshare.dev/my-app.memory",
		".memory=1Gi":                          "the nearest is mpshare.dev/memory",
	} {
		_, err := ParsePod(annotate(keys))
		require.ErrorContains(t, err, says, keys)
		require.Equal(t, refusal.InvalidRequest, refusal.From(err).Reason, keys)
	}
}

func TestLimits(t *testing.T) {
	parse := func(keys string) error { _, err := ParsePod(annotate(keys)); return err }
	require.NoError(t, parse("memory=4Gi"+strings.Repeat(" ", 4093)))
	require.ErrorContains(t, parse("memory=4Gi"+strings.Repeat(" ", 4094)), "the limit is 4 KiB")
	var own []string
	for i := range 63 {
		own = append(own, fmt.Sprintf("c%d.memory=1Gi", i))
	}
	keys := strings.Join(own, "|")
	require.NoError(t, parse(keys+"|memory=1Gi|containers=a"))
	require.ErrorContains(t, parse(keys+"|memory=1Gi|containers=a,b"), "the limit is 64")
	require.ErrorContains(t, parse(keys+"|a.memory=1Gi|b.memory=1Gi"), "the limit is 64")
}

func TestWhoAsks(t *testing.T) {
	for keys, want := range map[string]string{
		"memory=1Gi":                           "app other",
		"memory=1Gi|containers=app,":           "app",
		"memory=1Gi|containers=istio-proxy":    "istio-proxy",
		"memory=1Gi|istio-proxy.memory=1Gi":    "app other istio-proxy",
		"other.memory=1Gi":                     "other",
		"other.memroy=1Gi":                     "other",
		"memroy=1Gi":                           "app other",
		"=1Gi":                                 "app other",
		"memory.app=1Gi":                       "app other",
		"memory=1Gi|containers=$(names)":       "app other",
		"memory=1Gi|containers=":               "app other",
		"memory=junk|containers=app|other.x=1": "app other",
	} {
		var got []string
		for _, container := range []string{"app", "other", "istio-proxy"} {
			if Asks(annotate(keys), container, sidecars) {
				got = append(got, container)
			}
		}
		require.Equal(t, want, strings.Join(got, " "), keys)
	}
}

func TestOtherAnnotationsAndAGrantsVariablesAskNothing(t *testing.T) {
	annotations, env := map[string]string{"example.com/other": "1"}, []string{"PATH=/bin", "MPSHARE_GRANTED_MEMORY=1"}
	require.Nil(t, Filter(annotations))
	require.False(t, Asks(annotations, "app", sidecars))
	require.Nil(t, Lone(annotations, env))
}

func TestModelsMatchWholeWords(t *testing.T) {
	for model, want := range map[string]bool{"A100": true, "a100": true, "A100 80GB": true, "NVIDIA-A100": true, "A10": false,
		"100": false, "A100 40GB": false} {
		require.Equal(t, want, Request{Models: []string{"T4", model}}.MatchesModel("NVIDIA A100-SXM4-80GB"), model)
	}
}

func TestLone(t *testing.T) {
	for _, tc := range []struct{ name, annotations, env, want string }{
		{"variables ask", "gpus=2", "MPSHARE_MEMORY=1Gi", "gpus=2|memory=1Gi"},
		{"an annotation wins", "memory=2Gi", "MPSHARE_MEMORY=1Gi", "memory=2Gi"},
		{"over another way to say it", "fraction=0.5", "MPSHARE_MEMORY=1Gi MPSHARE_COMPUTE=5", "fraction=0.5"},
		{"and the other way round", "memory=2Gi", "MPSHARE_FRACTION=1", "memory=2Gi"},
		{"the last variable counts", "gpus=2", "MPSHARE_MEMORY=1Gi MPSHARE_MEMORY=3Gi MPSHARE_MODEL=T4 MPSHARE_MODEL=",
			"gpus=2|memory=3Gi"},
		{"an unknown variable is kept, to be refused", "gpus=2", "MPSHARE_MEMROY=1Gi MPSHARE_GRANTED_GPUS=x", "gpus=2|memroy=1Gi"},
	} {
		require.Equal(t, Filter(annotate(tc.want)), Lone(annotate(tc.annotations), strings.Fields(tc.env)), tc.name)
	}
	pod, err := ParseLone(Lone(nil, []string{"MPSHARE_MEMORY=1Gi"}))
	require.NoError(t, err)
	require.Equal(t, []Request{{Memory: 1024, GPUs: 1}}, pod.Requests)
	for keys, says := range map[string]string{
		"app.memory=1Gi":            "write mpshare.dev/memory on that container",
		"memory=1Gi|containers=app": "drop it",
		"memroy=1Gi":                "MPSHARE_MEMORY",
	} {
		_, err := ParseLone(annotate(keys))
		require.ErrorContains(t, err, says)
	}
}

func FuzzParsePod(f *testing.F) {
	for _, keys := range []string{
		"memory=1,500.5Mi|compute=25%", "fraction=1/6|gpus=all|containers=app,x",
		"app.memory=25%|app.uuid=GPU-a|app.model=T4,|app.priority=low",
	} {
		f.Add(keys, "app")
	}
	f.Fuzz(func(t *testing.T, keys, container string) {
		annotations := annotate(keys)
		asks := Asks(annotations, container, sidecars)
		_, loneErr := ParseLone(annotations)
		pod, err := ParsePod(annotations)
		if err != nil {
			require.Error(t, loneErr)
			require.Equal(t, refusal.InvalidRequest, refusal.From(err).Reason)
			require.NotRegexp(t, `[\x00-\x1f]`, err.Error()+loneErr.Error())
			return
		}
		_, gets := pod.ShareOf(container, sidecars)
		require.Equal(t, gets, asks)
		for _, r := range pod.Requests {
			require.NotEqual(t, r.Memory > 0, r.Part.IsSet())
			require.LessOrEqual(t, r.Part.Num, r.Part.Den)
			require.True(t, r.Compute >= 0 && r.Compute <= 100 && r.GPUs >= 0)
		}
	})
}
