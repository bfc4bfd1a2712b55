package nodefile

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"mpshare.dev/mpshare/internal/node"
)

func TestLoad(t *testing.T) {
	n, err := Load("../../tests/nodes/t4.yaml")
	require.NoError(t, err)
	t4 := node.GPU{UUID: "GPU-bae34403-0128-5d25-ab2e-42bec1d521dd", Model: "Tesla T4", Memory: 15360, SMs: 40, Capability: "7.5"}
	require.Equal(t, node.Node{Driver: "550.127.05", GPUs: []node.GPU{t4}}, n)
	require.Equal(t, "GPU 0 (Tesla T4)", t4.Name(0))
	printed, err := yaml.Marshal(From(n))
	require.NoError(t, err)
	require.Contains(t, string(printed), "memory: 15360Mi\n")
	again, err := Parse(printed)
	require.NoError(t, err)
	require.Equal(t, n, again)
}

func TestVersionsNeedNoQuotes(t *testing.T) {
	n, err := Parse([]byte("driver: 580.10\ngpus: [{uuid: GPU-a, capability: 8.0, sms: '10'}]"))
	require.NoError(t, err)
	require.Equal(t, node.Node{Driver: "580.10", GPUs: []node.GPU{{UUID: "GPU-a", Capability: "8.0", SMs: 10}}}, n)
}

func TestParseNamesTheFault(t *testing.T) {
	const head = "driver: '580'\ngpus:\n"
	for text, says := range map[string]string{
		"":                                      "needs a driver and a list of gpus",
		"driver: latest\ngpus: []":              `line 1: driver "latest" is not a version`,
		head + "- {uuid: GPU-a, memory: 4096}":  `line 3: memory "4096" has no unit; write 4096Mi`,
		head + "- {uuid: GPU-a, sm: 4}":         `line 3: unknown key "sm"; the nearest is sms`,
		head + "- {uuid: GPU-a, sms: -4}":       `sms "-4" is not a whole number`,
		head + "- {uuid: 'GPU-a,b'}":            "is not like GPU-",
		head + "- uuid: GPU-a\n- uuid: GPU-A":   "line 4: uuid GPU-A is there twice",
		head + "#" + strings.Repeat(" ", 1<<20): "limit of 1 MiB",
	} {
		_, err := Parse([]byte(text))
		require.ErrorContains(t, err, says)
	}
}

func FuzzParse(f *testing.F) {
	mig, err := os.ReadFile("../../tests/nodes/h100-mig.yaml")
	require.NoError(f, err)
	f.Add(mig)
	f.Add([]byte(`{"driver": "580.1", "gpus": [{"uuid": "GPU-a", "memory": "0Mi"}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		n, err := Parse(data)
		if err != nil {
			return
		}
		printed, err := json.Marshal(From(n))
		require.NoError(t, err)
		again, err := Parse(printed)
		require.NoError(t, err)
		require.Equal(t, n, again)
	})
}
