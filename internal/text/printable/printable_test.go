package printable

import (
	"encoding/json"
	"math/rand/v2"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"
)

func TestOutputIsPrintableAndParsesToTheSameValue(t *testing.T) {
	type record struct {
		Names []string          `json:"names"`
		Env   map[string]string `json:"env"`
		Count int               `json:"count"`
	}
	parts := []string{
		"\u202e", "\u2066", "\u200f", "\u061c", "\u2028", "\u2029", "\u0085", "\u009b", "\ufeff", "\U000e0041", "\x1b[9m", "\x7f", "\x00",
		"\t", "\r", "\n", " ", "\u00a0", `\`, `\u202e`, `"`, "'", ": ", "#", "- ", "yes", "1", "é😀", strings.Repeat("long ", 20),
	}
	random := rand.New(rand.NewPCG(1, 0))
	name := func() (name string) {
		for range random.IntN(5) {
			name += parts[random.IntN(len(parts))]
		}
		return name
	}
	for range 2000 {
		want := record{[]string{name(), name()}, map[string]string{name(): name()}, 12345678}
		asJSON, err := JSON(want)
		require.NoError(t, err)
		asYAML, err := YAML(want)
		require.NoError(t, err, "%+q", want.Names)
		var fromJSON, fromYAML record
		require.NoError(t, json.Unmarshal(asJSON, &fromJSON))
		require.NoError(t, yaml.Unmarshal(asYAML, &fromYAML), "%s", asYAML)
		require.Equal(t, want, fromJSON)
		require.Equal(t, want, fromYAML, "%s", asYAML)
		for _, r := range string(asJSON) + string(asYAML) {
			if r != '\n' && unicode.In(r, unicode.C, unicode.Zl, unicode.Zp) {
				t.Fatalf("%U is printed raw:\n%+q\n%+q", r, asJSON, asYAML)
			}
		}
	}
}

func TestOnlyTheHostileNameIsQuoted(t *testing.T) {
	data, err := YAML(map[string][]string{"pods": {"web", "a\u202eb"}})
	require.NoError(t, err)
	require.Equal(t, "pods:\n- web\n- \"a\\u202eb\"\n", string(data))
}
