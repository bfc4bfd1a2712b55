package setup

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	podmanDropIns = "/etc/containers/containers.conf.d"
	podmanDropIn  = podmanDropIns + "/mpshare.conf"
	// podman reads the first of these by itself. "podman build" and buildah read
	// both, whatever the config says, and fail if a file there has the stage precreate.
	packagedHooks, localHooks = "/usr/share/containers/oci/hooks.d", "/etc/containers/oci/hooks.d"
	ownHooks                  = "/etc/containers/oci/mpshare.d"
	hookFile                  = "mpshare.json"
)

const hookText = `{
  "version": "1.0.0",
  "hook": {
    "path": %s,
    "args": ["mpshare-hook", "precreate"]
  },
  "when": {"always": true},
  "stages": ["precreate"]
}
`

// podmanConfig is what podman's files come to. A later one replaces a list.
type podmanConfig struct {
	hookDirs, wrapper []string
	// hookDirsFile is the last file to set hookDirs, if any does.
	hookDirsFile string
}

func (h Host) readPodman(except string) (config podmanConfig, err error) {
	config.hookDirs = []string{packagedHooks}
	files := []string{"/usr/share/containers/containers.conf", "/etc/containers/containers.conf"}
	files = append(files, h.filesIn(podmanDropIns, ".conf")...)
	for _, path := range slices.DeleteFunc(files, func(path string) bool { return path == except }) {
		_, values, err := h.readSettings(path, parseTOML)
		if err != nil {
			return config, err
		}
		// A list can end in a table of attributes, which reads as an empty item.
		list := func(k key) []string {
			return slices.DeleteFunc(values.list(k), func(item string) bool { return item == "" })
		}
		if values["engine.hooks_dir"] != "" {
			config.hookDirs, config.hookDirsFile = list("engine.hooks_dir"), path
		}
		if values["engine.runtimes."+runtimeName] != "" {
			config.wrapper = list("engine.runtimes." + runtimeName)
		}
	}
	return config, nil
}

// planPodman registers the wrapper, and precreate for the containers that use podman's own runtime.
func planPodman(p *Plan) error {
	wrapper, err := p.host.engineProgram("podman", runtimeProgram)
	if err != nil {
		return err
	}
	hook, err := p.host.program("mpshare-hook")
	if err != nil {
		return err
	}
	config, err := p.host.readPodman(podmanDropIn)
	if err != nil {
		return err
	}
	text := "# Written by `mpshare setup`.\n"
	const onlyWithRuntime = "As it is, podman's containers get shares only with --runtime " + runtimeName + "."
	dir, listed := config.hookDir()
	switch {
	case len(config.hookDirs) == 0:
		dir = ""
		p.note("podman's hooks_dir is empty. " + onlyWithRuntime)
	case !p.host.isWorldAccessible(hook):
		dir = ""
		p.note("Not every user can run %s, and as a hook it would fail all rootless containers. "+onlyWithRuntime, hook)
	case listed:
	case filepath.Dir(config.hookDirsFile) == podmanDropIns && config.hookDirsFile > podmanDropIn:
		p.note("Add %s to hooks_dir in %s. "+onlyWithRuntime, quoted(dir), config.hookDirsFile)
	default:
		var dirs []string
		for _, dir := range append(config.hookDirs, dir) {
			dirs = append(dirs, quoted(dir))
		}
		text += "[engine]\n# This replaces an earlier file's list. If you change that, run setup again.\n" +
			"hooks_dir = [" + strings.Join(dirs, ", ") + "]\n\n"
	}
	if !slices.ContainsFunc(config.wrapper, p.host.exists) { // It may be the operator's own choice.
		text += fmt.Sprintf("[engine.runtimes]\n%s = [%s]\n", runtimeName, quoted(wrapper))
	}
	if err := p.write(podmanDropIn, text, nil); err != nil || dir == "" {
		return err
	}
	return p.write(filepath.Join(dir, hookFile), fmt.Sprintf(hookText, quoted(hook)), nil)
}

// hookDir returns a folder for the hook's file that builds don't read, and whether podman is told of it already.
func (c podmanConfig) hookDir() (dir string, listed bool) {
	for _, dir := range slices.Backward(c.hookDirs) {
		if clean := filepath.Clean(dir); clean != packagedHooks && clean != localHooks {
			return dir, true
		}
	}
	return ownHooks, false
}

// isWorldAccessible reports whether every user can reach a program's folder.
func (h Host) isWorldAccessible(program string) bool {
	for dir := filepath.Dir(program); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if info, err := os.Stat(h.path(dir)); err == nil && info.Mode()&0o001 == 0 {
			return false
		}
	}
	return true
}

// Podman says how podman knows mpshare. Either the wrapper or the hook will do.
func (h Host) Podman() (Registration, error) {
	r := Registration{Installed: h.hasEngine("podman")}
	config, err := h.readPodman("")
	if err != nil || !r.Installed {
		return r, err
	}
	if len(config.wrapper) > 0 { // podman takes the first that exists.
		r.Programs = append(r.Programs, config.wrapper[max(slices.IndexFunc(config.wrapper, h.exists), 0)])
	}
	for _, dir := range []string{packagedHooks, localHooks} {
		if path := filepath.Join(dir, hookFile); h.exists(path) {
			r.Misplaced = append(r.Misplaced, path)
		}
	}
	for _, dir := range config.hookDirs {
		var file struct{ Hook struct{ Path string } }
		path := filepath.Join(dir, hookFile)
		data, err := os.ReadFile(h.path(path))
		if err != nil {
			continue
		}
		if err := json.Unmarshal(data, &file); err != nil {
			return r, fmt.Errorf("read %s: %w", path, err)
		}
		r.Programs = append(r.Programs, file.Hook.Path)
	}
	if len(r.Programs) == 0 {
		r.Missing = []string{"the runtime mpshare or the precreate hook"}
	}
	return r, nil
}
