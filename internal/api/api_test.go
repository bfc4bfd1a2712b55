package api

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/refusal"
)

func TestRuntimesThatDropDevicesAreRefused(t *testing.T) {
	for version, refused := range map[string]bool{
		"1.6.38": true, "v1.7.29": true, "2.0.7-k3s1": true, "1.7.30": false, "v2.1.0": false, "2.4.2+unknown": false, "dev": false,
	} {
		assert.Equal(t, refused, Runtime{Name: "containerd", Version: version}.Check() != nil, version)
	}
	assert.NoError(t, Runtime{Name: "another", Version: "1.6.0"}.Check())
}

func TestARefusedRuntimeIsBothARefusalAndAProblem(t *testing.T) {
	for _, tc := range []struct {
		runtime Runtime
		kind    problem.Kind
		cause   string
	}{
		{Runtime{"containerd", "1.7.29"}, problem.ContainerdVersion, "containerd 1.7.29 drops the GPUs"},
		{Runtime{"v2", "v2.0.3"}, problem.ContainerdVersion, "containerd v2.0.3 drops the GPUs"},
		{Runtime{"cri-o", "1.33.5"}, problem.CRIO, "CRI-O 1.33.5 drops the GPUs"},
		{Runtime{"cri-o", "1.34.0"}, problem.CRIO, "no sandbox process"},
		{Runtime{"cri-o", "dev"}, problem.CRIO, "no sandbox process"},
	} {
		err := tc.runtime.Check()
		require.ErrorContains(t, err, tc.cause)
		found := problem.From(err, problem.Kind{})
		assert.True(t, found.Of(tc.kind), tc.runtime)
		assert.EqualError(t, err, "mpshare: not-ready: "+found.Cause+"; "+tc.kind.Remedy)
		assert.EqualError(t, refusal.From(err), err.Error())
	}
}

func TestHoldersWithTheSameTextInOtherPlacesDiffer(t *testing.T) {
	assert.NotEqual(t, Holder{Kind: KindPod, Namespace: "a/b", Name: "c"}.Key(), Holder{Kind: KindPod, Namespace: "a", Name: "b/c"}.Key())
	assert.NotEqual(t, Holder{Kind: KindContainer, ID: "a"}.Key(), Holder{Kind: KindProcess, ID: "a"}.Key())
	assert.Equal(t, Holder{Kind: KindContainer, ID: "a"}.Key(), Holder{Kind: KindContainer, ID: "a", Name: "renamed"}.Key())
}

func TestEveryFailureIsARefusal(t *testing.T) {
	client := NewClient(t.TempDir() + "/none")
	_, err := client.Status(t.Context())
	require.ErrorContains(t, err, "mpshare: not-ready: mpsd is not running")
	assert.True(t, IsUnreachable(err))

	_, err = client.Book(t.Context(), BookRequest{Container: strings.Repeat("x", MaxRequest)})
	require.ErrorContains(t, err, "mpshare: invalid-request: the request is past the limit of 1 MiB")
	assert.False(t, IsUnreachable(err), "one tenant's request must not take the plugin's link down")
}
