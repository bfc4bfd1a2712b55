package agent

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
)

func TestVersion1OpensWhole(t *testing.T) {
	r, err := openRecords("testdata/v1")
	require.NoError(t, err)
	request := api.PrepareRequest{
		Claim: "c1", Holder: api.Holder{Kind: api.KindPod, ID: "p1", Namespace: "team", Name: "web"},
		Annotations: map[string]string{"mpshare.dev/memory": "4Gi"}, GPUs: map[string][]string{"": {"GPU-a"}},
	}
	require.Equal(t, map[string]record{"c1": newRecord(request, "web-mpshare-x7k2p")}, r.claims)
	require.Equal(t, request, r.claims["c1"].request())

	sample, err := os.ReadFile(r.path)
	require.NoError(t, err)
	r.path = filepath.Join(t.TempDir(), "prepared.json")
	require.NoError(t, r.add(r.claims["c1"]))
	written, err := os.ReadFile(r.path)
	require.NoError(t, err)
	require.JSONEq(t, string(sample), string(written), "a rollback reads what is written")
}

func TestRecordsThatCannotBeReadSayWhatToDo(t *testing.T) {
	for content, remedy := range map[string]string{`{"version": 2, "claims": []}`: "upgrade again", `{"vers`: "delete "} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, "prepared.json"), []byte(content), 0o600))
		_, err := openRecords(dir)
		require.ErrorContains(t, err, remedy)
	}
}
