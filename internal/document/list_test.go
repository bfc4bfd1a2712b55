package document

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// describe writes out a value with its lines, and its aliases expanded.
func describe(v Value) string {
	text := fmt.Sprintf("%d:%q(", v.Line(), v.Text())
	for _, item := range v.Items() {
		text += describe(item)
	}
	for key, value := range v.Pairs() {
		text += describe(key) + describe(value)
	}
	return text + ")"
}

func describeObjects(v Value) (objects []string, _ error) {
	if !isListKind(v) || !v.Get("items").IsList() {
		return []string{describe(v)}, nil
	}
	for _, item := range v.Get("items").Items() {
		objects = append(objects, v.Get("kind").Text()+describe(item))
	}
	return objects, nil
}

func TestAListInPiecesIsTheSameList(t *testing.T) {
	for _, tc := range []struct {
		name, text string
		// reads is 0 where the List can't be read in pieces.
		reads int
	}{
		{"as kubectl prints it", "apiVersion: v1\nitems:\n- a: 1\n  b:\n  - c\n- a: 2\n- a: 3\nkind: List\nmetadata: {}\n", 3},
		{"indented, with comments", "kind: PodList\nitems: # all\n  - a: 1\n\n# two\n  - a: 2\n  - a: 3", 3},
		{"among documents", "a: 0\n---\nitems:\n- a: 1\n- a: 2\nkind: List\n---\nkind: JobList\nitems:\n- a: 3\n- a: 4\n---\na: 5\n", 6},
		{"anchors", "x: &x {a: 0}\nitems:\n- &y {b: 1}\n- <<: [*x, *y]\n- &y {b: 2}\n- *y\nkind: List\n---\nz: *y\n", 5},
		{"text that looks like items", "items:\n- a: |+\n    - b\n    items:\n\n- a: 'b\u2028 c'\n- a: 3\nkind: List\n", 3},
		{"a string across items", "items:\n- a: 1\n- a: \"b\n- c\"\n- a: 2\nkind: List\n", 0},
		{"items in a string", "kind: List\na: \"\nitems:\n- b\n- c\n\"\n", 1},
		{"items twice", "kind: List\nitems:\n- a: 1\n- a: 2\nitems:\n- a: 3\n", 1},
		{"an alias after the items", "items:\n- &k List\n- b\nkind: *k\n", 1},
		{"another kind", "items:\n- a: 1\n- a: 2\nkind: Basket\n", 1},
		{"a syntax error", "items:\n- a: 1\n- a: 2\n- a: b: c\nkind: List\n", 0},
		{"an unknown anchor", "items:\n- a: 1\n- a: *b\nkind: List\n", 0},
		{"an alias in its anchor", "items:\n- a: 1\n- &b [*b]\nkind: List\n", 0},
		{"JSON", "{\"items\": [\n{\"items\": [1]},\n{\"a\":\n2}\n],\n\"kind\": \"PodList\"}\n{\"a\": 3}", 3},
		{"JSON of another kind", "{\"items\":\n[1,\n2], \"a\": \"items\", \"b\": [3], \"items\": [4]}\n[\"items\", [5]]", 2},
		{"JSON with items twice", `{"kind": "List", "items": [1], "items": [2, 3]}`, 2},
	} {
		for _, newline := range []string{"\n", "\r\n"} {
			data := []byte(strings.ReplaceAll(tc.text, "\n", newline))
			var want []string
			wantErr := Each(data, 1, func(v Value) error {
				objects, err := describeObjects(v)
				want = append(want, objects...)
				return err
			})
			reads := 0
			got, err := collect(data, 1, 1, func(v Value) ([]string, error) {
				reads++
				return describeObjects(v)
			})
			if wantErr != nil {
				require.EqualError(t, err, wantErr.Error(), tc.name)
				continue
			}
			require.NoError(t, err, tc.name)
			require.Equal(t, want, got, tc.name)
			if tc.reads > 0 {
				require.Equal(t, tc.reads, reads, tc.name)
			}
		}
	}
}
