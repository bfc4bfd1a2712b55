package setup

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	dropInName   = "mpshare.toml"
	dropInHeader = "# Written by `mpshare setup`, and removed by `mpshare setup --undo`.\n"
)

// configFile is one of containerd's files, with the edits so far.
type configFile struct {
	path     string
	saved    content
	text     string
	settings settings
}

func (f *configFile) version() int {
	version, _ := strconv.Atoi(f.settings["version"])
	return version
}

func (f *configFile) set(s setting) (err error) {
	if f.text, err = setTOML(f.text, s); err == nil {
		f.settings, err = parseTOML(f.text)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", f.path, err)
	}
	return nil
}

// containerdConfig is containerd's files, in the order in which it merges them.
type containerdConfig struct {
	files []*configFile
	// dropIn is where mpshare's own file belongs, if any folder is imported. It is among files, even before it exists.
	dropIn *configFile
	// wholeSections is set for 1.7, where a file that has a plugin's section replaces all of it.
	wholeSections bool
}

func (h Host) loadContainerdConfig(main string) (*containerdConfig, error) {
	c := &containerdConfig{}
	var dropIn string
	for pending := []string{main}; len(pending) > 0; pending = pending[1:] {
		f := &configFile{path: pending[0]}
		if slices.ContainsFunc(c.files, func(seen *configFile) bool { return seen.path == f.path }) {
			continue
		}
		var err error
		if f.saved, err = h.read(f.path); err != nil {
			return nil, err
		} else if !f.saved.exists && f.path != main && f.path != dropIn {
			return nil, fmt.Errorf("%s is imported but missing, so containerd would not start", f.path)
		}
		f.text = f.saved.text
		if f.settings, err = parseTOML(f.text); err != nil {
			return nil, fmt.Errorf("%s: %w", f.path, err)
		}
		if version := f.settings["version"]; strings.Trim(version, "0123456789") != "" {
			return nil, fmt.Errorf("%s: version is %s; write a bare number, such as 2", f.path, version)
		}
		if c.files = append(c.files, f); f.path == dropIn {
			c.dropIn = f
		}
		for _, pattern := range f.settings.list("imports") {
			if pattern = filepath.Clean(pattern); !filepath.IsAbs(pattern) {
				pattern = filepath.Join(filepath.Dir(f.path), pattern)
			}
			paths := h.imported(pattern)
			own := filepath.Join(filepath.Dir(pattern), dropInName)
			if matches, _ := filepath.Match(pattern, own); matches && dropIn == "" && !strings.ContainsAny(own, `*?[\`) {
				dropIn, paths = own, append(paths, own)
				slices.Sort(paths)
			}
			pending = append(pending, paths...)
		}
	}
	return c, nil
}

func (h Host) imported(pattern string) []string {
	if !strings.Contains(pattern, "*") {
		return []string{pattern}
	}
	paths, _ := filepath.Glob(h.path(pattern)) // containerd reports a bad pattern itself.
	for i, path := range paths {
		paths[i] = strings.TrimPrefix(path, h.Root)
	}
	return paths
}

// option is a key of a plugin's section. The section's name can depend on the file's version.
type option struct {
	section     func(version int) key
	table, name string
}

func (o option) in(f *configFile, value string) setting {
	table := o.section(f.version())
	if o.table != "" {
		table = table.child(o.table)
	}
	return setting{table, o.name, value}
}

// decider returns the file that has the last word on an option, if any has.
func (c *containerdConfig) decider(o option) *configFile {
	for _, f := range slices.Backward(c.files) {
		if f.settings[o.in(f, "").key()] != "" || c.wholeSections && f.settings.has(o.section(f.version())) {
			return f
		}
	}
	return nil
}

// value is the one that containerd will use, or empty for its default.
func (c *containerdConfig) value(o option) string {
	if f := c.decider(o); f != nil {
		return f.settings[o.in(f, "").key()]
	}
	return ""
}

// set gives an option a value: in the drop-in where that works and loses nothing, and otherwise in the file that decides it.
func (c *containerdConfig) set(o option, value string, dropInAllowed bool) error {
	if c.value(o) == value {
		return nil
	}
	f := c.decider(o)
	switch {
	case c.dropIn != nil && dropInAllowed && (f == nil || !c.wholeSections && slices.Index(c.files, f) < slices.Index(c.files, c.dropIn)):
		f = c.dropIn
	case f == nil:
		f = c.files[0]
	}
	if f == c.dropIn && f.text == "" {
		// containerd before 2.2 takes the last file's version for all of them.
		f.text = dropInHeader + "version = " + strconv.Itoa(c.files[0].version()) + "\n"
		f.settings, _ = parseTOML(f.text)
	}
	return f.set(o.in(f, value))
}

// disables reports whether disabled_plugins has one of these names.
func (c *containerdConfig) disables(names ...string) (*configFile, string) {
	for _, f := range c.files {
		for _, name := range f.settings.list("disabled_plugins") {
			if slices.Contains(names, name) {
				return f, name
			}
		}
	}
	return nil, ""
}
