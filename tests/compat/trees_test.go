//go:build compat

// Package compat holds this tree to the last release: nothing that the release offers may be missing,
// and each can replace the other under running clients. What the release offers is asked of its programs.
package compat

import (
	"errors"
	"go/scanner"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

// tree is the folder of a checkout that has been built.
type tree string

var current = tree(harness.Path())

func lastRelease(t *testing.T) tree {
	t.Helper()
	require.NotEmpty(t, os.Getenv("RELEASE_TREE"), `run "make test-compat"`)
	return tree(harness.Path(os.Getenv("RELEASE_TREE")))
}

func (tr tree) path(elem ...string) string { return filepath.Join(string(tr), filepath.Join(elem...)) }

// programs names the product's programs in bin/.
func (tr tree) programs(t *testing.T) (names []string) {
	t.Helper()
	paths, err := filepath.Glob(tr.path("bin/mps*"))
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		names = append(names, filepath.Base(path))
	}
	return names
}

// run returns what a program of the tree prints, and whether it succeeded.
func (tr tree) run(t *testing.T, program string, args ...string) (output string, ok bool) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), tr.path("bin", program), args...).CombinedOutput()
	if !errors.As(err, new(*exec.ExitError)) {
		require.NoError(t, err)
	}
	return string(out), err == nil
}

// literals finds the first group of pattern in each string literal of the product's source, in the files whose path has inPath.
// They are only guesses at what a program can't list, such as its routes: the program says which are right.
func (tr tree) literals(t *testing.T, inPath, pattern string) []string {
	t.Helper()
	wanted, found := regexp.MustCompile(pattern), map[string]bool{}
	files := os.DirFS(string(tr))
	require.NoError(t, fs.WalkDir(files, ".", func(path string, _ fs.DirEntry, err error) error {
		isTest := strings.HasPrefix(path, "tests/") || strings.HasSuffix(path, "_test.go")
		if err != nil || isTest || filepath.Ext(path) != ".go" || !strings.Contains(path, inPath) {
			return err
		}
		source, err := fs.ReadFile(files, path)
		for _, literal := range stringLiterals(source) {
			if match := wanted.FindStringSubmatch(literal); match != nil {
				found[match[1]] = true
			}
		}
		return err
	}))
	return slices.Sorted(maps.Keys(found))
}

func stringLiterals(source []byte) (literals []string) {
	var s scanner.Scanner
	s.Init(token.NewFileSet().AddFile("", -1, len(source)), source, nil, 0)
	for _, kind, text := s.Scan(); kind != token.EOF; _, kind, text = s.Scan() {
		if literal, err := strconv.Unquote(text); kind == token.STRING && err == nil {
			literals = append(literals, literal)
		}
	}
	return literals
}

// missing returns what the release offers and its successor doesn't.
func missing(release, successor []string) []string {
	lost := slices.DeleteFunc(slices.Clone(release), func(item string) bool { return slices.Contains(successor, item) })
	slices.Sort(lost)
	return slices.Compact(lost)
}

// wrapped returns a tree whose program is a shell script, which finds the real one in $real. It stands for a careless change.
func (tr tree) wrapped(t *testing.T, program, script string) tree {
	t.Helper()
	changed := tree(t.TempDir())
	writeFile(t, changed.path("bin", program), "#!/bin/sh\nreal='"+tr.path("bin", program)+"'\n"+script+"\nexec \"$real\" \"$@\"\n")
	return changed
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o755))
}
