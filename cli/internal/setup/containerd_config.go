package setup

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"mpshare.dev/mpshare/cli/internal/podruntime"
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
	f.text, err = setTOML(f.text, s)
	if err == nil {
		f.settings, err = parseTOML(f.text)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", f.path, err)
	}
	return nil
}

// containerdConfig is containerd's files, in the order in which it merges them.
type containerdConfig struct {
	runtime podruntime.Containerd
	files   []*configFile
	// dropIn is where mpshare's own file belongs, if any folder is imported. It is among files, even before it exists.
	dropIn *configFile
	// v1 is set for containerd 1.7, where a file that has a plugin's section replaces all of it.
	v1 bool
	// mergesCRI is set where k0s manages the config. It merges the CRI sections of its drop-ins itself.
	mergesCRI bool
}

func (h Host) readConfigFile(path string) (*configFile, error) {
	saved, settings, err := h.readSettings(path, parseTOML)
	if version := settings["version"]; strings.Trim(version, "0123456789") != "" {
		return nil, fmt.Errorf("%s: version is %s; write a bare number, such as 2", path, version)
	}
	return &configFile{path, saved, saved.text, settings}, err
}

func (h Host) loadContainerdConfig(runtime podruntime.Containerd) (*containerdConfig, error) {
	c := &containerdConfig{runtime: runtime}
	main, dropIn := runtime.EditedFile(), ""
	for pending := []string{main}; len(pending) > 0; pending = pending[1:] {
		if slices.ContainsFunc(c.files, func(seen *configFile) bool { return seen.path == pending[0] }) {
			continue
		}
		f, err := h.readConfigFile(pending[0])
		switch {
		case err != nil:
			return nil, err
		case f.path == dropIn:
			c.dropIn = f
		case f.path != main && !f.saved.exists:
			return nil, fmt.Errorf("%s is imported but missing, so containerd would not start", f.path)
		case f.path == main && runtime.DropIns != "" && generated.MatchString(f.text):
			// The imports are what k0s made of the drop-ins when it last looked, so read the drop-ins in their place.
			f.text = fmt.Sprintf("# k0s_managed=true\nversion = %d\nimports = [%q]\n", f.version(), runtime.DropIns)
			f.settings, _ = parseTOML(f.text)
			f.saved.text, c.mergesCRI = f.text, true
		}
		c.files = append(c.files, f)
		for _, pattern := range f.settings.list("imports") {
			pattern = filepath.Clean(pattern)
			if !filepath.IsAbs(pattern) {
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

// option is a key of NRI's section or of CRI's.
type option struct {
	cri         bool
	table, name string
}

// section is where a file has the option's plugin. CRI's name depends on the file's version.
func (o option) section(f *configFile) key {
	switch {
	case !o.cri:
		return key("plugins").child(podruntime.NRIPlugin)
	case f.version() < 3:
		return key("plugins").child(podruntime.OldCRIPlugin)
	}
	return key("plugins").child(podruntime.CRIPlugin)
}

func (o option) in(f *configFile, value string) setting {
	if o.table == "" {
		return setting{o.section(f), o.name, value}
	}
	return setting{o.section(f).child(o.table), o.name, value}
}

// merges reports whether the keys of an option's section add up across files.
func (c *containerdConfig) merges(o option) bool { return !c.v1 || o.cri && c.mergesCRI }

// lastToSet returns the file that has the last word on an option, if any has.
func (c *containerdConfig) lastToSet(o option) *configFile {
	for _, f := range slices.Backward(c.files) {
		if f.settings[o.in(f, "").key()] != "" || !c.merges(o) && f.settings.has(o.section(f)) {
			return f
		}
	}
	return nil
}

// value is the one that containerd will use, or empty for its default.
func (c *containerdConfig) value(o option) string {
	if f := c.lastToSet(o); f != nil {
		return f.settings[o.in(f, "").key()]
	}
	return ""
}

// set gives an option a value: in the drop-in where that works and loses nothing, and otherwise in the file that decides it.
func (c *containerdConfig) set(o option, value string) error {
	if c.value(o) == value {
		return nil
	}
	f := c.lastToSet(o)
	switch {
	case c.dropIn != nil && c.merges(o) && slices.Index(c.files, f) < slices.Index(c.files, c.dropIn):
		f = c.dropIn
	case c.dropIn != nil && f == nil && !o.cri: // In 1.7, CRI's section there would hide what the operator later puts in theirs.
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
