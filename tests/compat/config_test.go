//go:build compat

package compat

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestConfigKeysAreKept(t *testing.T) {
	release := lastRelease(t)
	words := configWords(t, release)
	offered := release.settings(t, words)
	t.Logf("the release has these settings: %q", offered)
	require.Subset(t, offered, []string{"minMemory", "namespaces.NAME.memory", "pools: per-gpu"},
		"the release's answers were not understood")
	require.Empty(t, missing(offered, current.settings(t, words)))
}

func TestALostConfigKeyOrValueIsNoticed(t *testing.T) {
	words := []string{"pools", "per-gpu", "shared", "minMemory"}
	renamed := current.wrapped(t, "mpshare", `sed -i 's/minMemory/leastMemory/; s/per-gpu/each/' "$3"`)
	require.Equal(t, []string{"minMemory", "pools: per-gpu"}, missing(lastRelease(t).settings(t, words), renamed.settings(t, words)))
}

func configWords(t *testing.T, release tree) []string {
	return release.literals(t, "internal/config", `^([a-z][\w-]*)$`)
}

// settings returns those of the words that the tree knows as keys, and as values that a key chooses from.
func (tr tree) settings(t *testing.T, words []string) (known []string) {
	t.Helper()
	release, file := lastRelease(t), filepath.Join(t.TempDir(), "config.yaml")
	problem := func(format string, args ...any) string {
		writeFile(t, file, fmt.Sprintf(format, args...))
		output, _ := tr.run(t, "mpshare", "plan", "--config", file,
			"--node", release.path("tests/nodes/rtx4090.yaml"), release.path("tests/cases/two-halves.yaml"))
		_, problem, _ := strings.Cut(output, file)
		return problem
	}
	require.Contains(t, problem("nonsense: 1"), "unknown key")
	for _, key := range words {
		if !strings.Contains(problem("namespaces: {default: {%s: nonsense}}", key), "unknown key") {
			known = append(known, "namespaces.NAME."+key)
		}
		answer := problem("%s: nonsense", key)
		if strings.Contains(answer, "unknown key") {
			continue
		}
		known = append(known, key)
		for _, value := range words {
			if answer != "" && problem("%s: %s", key, value) == "" {
				known = append(known, key+": "+value)
			}
		}
	}
	return known
}
