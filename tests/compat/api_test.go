//go:build compat

package compat

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

func TestGoAPIIsKept(t *testing.T) {
	release := lastRelease(t)
	require.Contains(t, release.exportedPackages(t), "mpshare.dev/mpshare/hook")
	require.Empty(t, incompatibleChanges(t, release, current))
}

func TestALostFunctionOrPackageIsNoticed(t *testing.T) {
	before, after := tree(t.TempDir()), tree(t.TempDir())
	for _, tr := range []tree{before, after} {
		writeFile(t, tr.path("go.mod"), "module example.test/m\n\ngo 1.24\n")
	}
	writeFile(t, before.path("a/a.go"), "package a\nfunc Kept() {}\nfunc Lost() {}\n")
	writeFile(t, before.path("b/b.go"), "package b\n")
	writeFile(t, before.path("internal/c/c.go"), "package c\n")
	writeFile(t, after.path("a/a.go"), "package a\nfunc Kept() {}\nfunc Added() {}\n")
	require.Equal(t, []string{"example.test/m/b is gone", "example.test/m/a: - Lost: removed"}, incompatibleChanges(t, before, after))
}

func incompatibleChanges(t *testing.T, release, successor tree) (changes []string) {
	t.Helper()
	apidiff, saved := harness.Path(".tools/bin/apidiff"), filepath.Join(t.TempDir(), "api")
	require.FileExists(t, apidiff, `run "make tools-apidiff"`)
	packages := release.exportedPackages(t)
	gone := missing(packages, successor.exportedPackages(t))
	for _, path := range gone {
		changes = append(changes, path+" is gone")
	}
	for _, path := range missing(packages, gone) {
		release.tool(t, apidiff, "-w", saved, path)
		for change := range strings.Lines(successor.tool(t, apidiff, "-incompatible", saved, path)) {
			changes = append(changes, path+": "+strings.TrimSpace(change))
		}
	}
	return changes
}

var notExported = regexp.MustCompile(`/(internal|tests)(/|$)`)

// exportedPackages lists the product's packages that another module can import.
func (tr tree) exportedPackages(t *testing.T) (paths []string) {
	t.Helper()
	for path := range strings.FieldsSeq(tr.tool(t, "go", "list", "-f", `{{if ne .Name "main"}}{{.ImportPath}}{{end}}`, "./...")) {
		if !notExported.MatchString(path) {
			paths = append(paths, path)
		}
	}
	return paths
}

// tool runs a program in the tree, and returns its standard output.
func (tr tree) tool(t *testing.T, name string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir, cmd.Stderr = string(tr), &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s: %s", cmd, &stderr)
	return string(out)
}
