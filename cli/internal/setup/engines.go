package setup

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// The runtime that the engines are given, and its program.
const (
	runtimeName    = "mpshare"
	runtimeProgram = "mpshare-runtime"
)

// Registration is what an engine's config says of mpshare.
type Registration struct {
	// Installed is whether the host has the engine.
	Installed bool
	// Programs are those of mpshare's that it will run, and Missing is what its config lacks.
	Programs, Missing []string
	// Misplaced are files of the precreate hook that make every build fail.
	Misplaced []string
}

func (h Host) hasEngine(program string) bool {
	if _, err := exec.LookPath(program); err == nil && h.Root == "" {
		return true
	}
	return slices.ContainsFunc([]string{"/usr/local/bin", "/usr/bin", "/usr/sbin"}, func(dir string) bool {
		return h.exists(filepath.Join(dir, program))
	})
}

// engineProgram returns the path of the program of mpshare's that an engine is to run.
func (h Host) engineProgram(engine, program string) (string, error) {
	if !h.hasEngine(engine) {
		return "", notApplicable("%s is not installed", engine)
	}
	return h.program(program)
}

// filesIn returns the files of a folder that end in one of these ways, in order.
func (h Host) filesIn(dir string, extensions ...string) (paths []string) {
	entries, _ := os.ReadDir(h.path(dir)) // A folder that is missing has none.
	for _, entry := range entries {
		if !entry.IsDir() && slices.Contains(extensions, filepath.Ext(entry.Name())) {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

// readSettings takes a file that is missing or blank for one with no settings.
func (h Host) readSettings(path string, parse func(string) (settings, error)) (content, settings, error) {
	file, err := h.read(path)
	if err != nil || strings.TrimSpace(strings.TrimPrefix(file.text, byteOrderMark)) == "" {
		return file, settings{}, err
	}
	values, err := parse(file.text)
	if err != nil {
		return file, nil, fmt.Errorf("%s: %w", path, err)
	}
	return file, values, nil
}
