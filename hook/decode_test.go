package hook

import (
	"encoding/json"
	"io"
	"strings"
	"testing"

	oci "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/request"
)

func TestASpecThatAsksIsRefusedPastTheLimit(t *testing.T) {
	const want = "mpshare: invalid-request: the container's spec is past the limit of 16 MiB"
	h := newHost(t, &mpsd{})
	largest := askingSpec + strings.Repeat(" ", maxSpec-len(askingSpec))
	_, err := through(t, h, largest, "create")
	require.NoError(t, err)
	_, err = through(t, h, largest+" ", "create")
	require.EqualError(t, err, want)
	require.EqualError(t, precreate(h, strings.NewReader(largest+" "), io.Discard), want)
}

// FuzzSpec checks that no request is missed, and that whatever is read can be given its grant.
func FuzzSpec(f *testing.F) {
	for _, seed := range []string{
		askingSpec, `{}`, `null`, `[`, `{"annotations": {"mpshare.dev\/memory": "1Gi"}, "mounts": null, "hooks": null}`,
		`{"process": {"env": ["\u004dPSHARE_GPUS=2", "", "="]}, "mounts": [null], "linux": {"resources": {}}}`,
	} {
		f.Add([]byte(seed))
	}
	h := newHost(f, nil)
	f.Fuzz(func(t *testing.T, text []byte) {
		c, err := readContainer(text)
		if c == nil || err != nil {
			plain := container{}
			if json.Unmarshal(text, &plain.spec) == nil && !plain.isInKubernetes() {
				require.NoError(t, err)
				require.Nil(t, request.Lone(plain.spec.Annotations, plain.env()), "its request was missed")
			}
			return
		}
		_, _ = c.podmanID()
		_, _ = c.decision()
		c.describe()
		edited, err := rewrite(text, func(spec *oci.Spec) error { return h.apply(testGrant(), spec, testID) })
		require.NoError(t, err)
		var spec oci.Spec
		require.NoError(t, json.Unmarshal(edited, &spec))
		require.Subset(t, edits.Describe(&spec).Env, testGrant().Edits.Env)
		granted, refused := (&container{spec: spec}).decision()
		require.True(t, granted || refused != nil)
	})
}
