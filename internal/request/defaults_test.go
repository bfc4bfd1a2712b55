package request

import (
	"fmt"
	"maps"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/size"
)

var allDefaults = Defaults{KeyCompute: "proportional", KeyPriority: "low", KeyIsolation: "server"}

func TestDefaultsFillWhatAShareLeavesOut(t *testing.T) {
	for _, tc := range []struct{ name, keys, added string }{
		{"all of them", "memory=4Gi", "|compute=proportional|priority=low|isolation=server"},
		{"its own values win", "memory=4Gi|compute=100|priority=normal|isolation=shared", ""},
		{"even a bad one, which is then refused", "memory=4Gi|compute=|priority=x|isolation=x", ""},
		{"a fraction has its compute", "fraction=1/4", "|priority=low|isolation=server"},
		{"each share by itself", "fraction=1/4|priority=normal|isolation=shared|a.memory=1Gi|a.isolation=shared",
			"|a.compute=proportional|a.priority=low"},
		{"a container's share gives the pod none", "a.fraction=1", "|a.priority=low|a.isolation=server"},
		{"a request with no memory is left to be refused", "model=T4|a.memroy=1Gi", ""},
	} {
		t.Run(tc.name, func(t *testing.T) {
			asked := annotate(tc.keys)
			require.Equal(t, annotate(tc.keys+tc.added), allDefaults.Apply(asked))
			require.Equal(t, annotate(tc.keys), asked, "its argument has changed")
			require.Equal(t, asked, Defaults(nil).Apply(asked))
		})
	}
	require.Nil(t, allDefaults.Apply(nil))
	require.Equal(t, map[string]string{"memory": "1Gi"}, allDefaults.Apply(map[string]string{"memory": "1Gi"}))
}

func FuzzDefaults(f *testing.F) {
	for _, keys := range []string{"memory=1Gi", "a.fraction=1|containers=b", "compute.memory=1Gi|memory.a=1", "memory=1Gi|a.gpus=2"} {
		f.Add(keys, "a")
	}
	f.Fuzz(func(t *testing.T, keys, container string) {
		asked := annotate(keys)
		filled := allDefaults.Apply(asked)
		require.Subset(t, filled, asked)
		require.True(t, maps.Equal(filled, allDefaults.Apply(filled)), "a second time adds more")
		require.Equal(t, Asks(asked, container, sidecars), Asks(filled, container, sidecars))
		_, before := ParsePod(asked)
		_, after := ParsePod(filled)
		require.Equal(t, before, after)
	})
}

func TestProportionalCompute(t *testing.T) {
	for _, tc := range []struct {
		name, memory string
		usable       size.MiB
		want         int
	}{
		{"it rounds down", "4Gi", 15232, 26},
		{"an exact part", "4000Mi", 16000, 25},
		{"at least 1", "512Mi", 143027, 1},
		{"the whole GPU", "15232Mi", 15232, 100},
		{"no more than the whole", "1Ti", 15232, 100},
		{"a percentage is itself, though its memory rounds down", "25%", 22906, 25},
		{"a small percentage", "0.5%", 143027, 1},
	} {
		t.Run(tc.name, func(t *testing.T) {
			pod, err := ParsePod(annotate(fmt.Sprintf("memory=%s|compute= Proportional", tc.memory)))
			require.NoError(t, err)
			require.Equal(t, tc.want, pod.Requests[0].ComputeOn(tc.usable))
		})
	}
}

func TestABadComputeOrIsolationGetsTheValuesThatWouldDo(t *testing.T) {
	for keys, says := range map[string]string{
		"memory=1Gi|compute=proportionate":  "from 1 to 100, or proportional",
		"memory=1Gi|isolation=true":         `mpshare.dev/isolation "true" is neither shared nor server`,
		"fraction=1/2|compute=proportional": "sets both memory and compute",
	} {
		_, err := ParsePod(annotate(keys))
		require.ErrorContains(t, err, says)
	}
}
