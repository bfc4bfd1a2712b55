package config

import (
	"slices"
	"strconv"
	"strings"

	"mpshare.dev/mpshare/internal/node"
)

// Selection is the GPUs that are mpshare's. The zero Selection is all of them, by default.
type Selection struct {
	// All is set if the operator wrote "all".
	All bool `json:"all,omitempty"`
	// Only has UUIDs, and cards' indexes as nvidia-smi gives them. A card brings its MIG devices.
	// It is nil for every GPU, and empty for none.
	Only []string `json:"only"`
}

// IsSet reports whether the operator has said which GPUs are mpshare's, even if that is all.
func (s Selection) IsSet() bool { return s.All || s.Only != nil }

// Selected reports, for each of the node's GPUs, whether it is mpshare's.
func (s Selection) Selected(n node.Node) []bool {
	selected := make([]bool, len(n.GPUs))
	for i, names := range namesOf(n) {
		selected[i] = s.Only == nil || slices.ContainsFunc(s.Only, names.has)
	}
	return selected
}

// Unmatched returns the entries that select nothing on this node.
func (s Selection) Unmatched(n node.Node) (unmatched []string) {
	names := slices.Concat(namesOf(n)...)
	for _, entry := range s.Only {
		if !names.has(entry) {
			unmatched = append(unmatched, entry)
		}
	}
	return unmatched
}

// gpuNames are the entries that select a GPU, in lower case.
type gpuNames []string

func (names gpuNames) has(entry string) bool { return slices.Contains(names, strings.ToLower(entry)) }

func namesOf(n node.Node) []gpuNames {
	indexes := map[string]int{}
	names := make([]gpuNames, len(n.GPUs))
	for i, g := range n.GPUs {
		card := g.Card()
		if _, seen := indexes[card]; !seen {
			indexes[card] = len(indexes)
		}
		names[i] = gpuNames{strings.ToLower(g.UUID), strings.ToLower(card), strconv.Itoa(indexes[card])}
	}
	return names
}
