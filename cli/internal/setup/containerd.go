package setup

import (
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/refusal"
)

// The sections of containerd's config: NRI's, and CRI's in 1.7 and from 2.0.
const (
	NRIPlugin    = "io.containerd.nri.v1.nri"
	OldCRIPlugin = "io.containerd.grpc.v1.cri"
	CRIPlugin    = "io.containerd.cri.v1.runtime"
)

func nriSection(int) key { return key("plugins").child(NRIPlugin) }

func criSection(version int) key {
	if version < 3 {
		return key("plugins").child(OldCRIPlugin)
	}
	return key("plugins").child(CRIPlugin)
}

var (
	nriDisabled   = option{section: nriSection, name: "disable"}
	nriClosed     = option{section: nriSection, name: "disable_connections"}
	nriSocket     = option{section: nriSection, name: "socket_path"}
	validator     = option{section: nriSection, table: "default_validator", name: "enable"}
	hooksRejected = option{section: nriSection, table: "default_validator", name: "reject_oci_hook_adjustment"}
	cdiEnabled    = option{section: criSection, name: "enable_cdi"}
	cdiDirs       = option{section: criSection, name: "cdi_spec_dirs"}
)

// podRuntime returns the containerd that runs this host's pods.
func (h Host) podRuntime() (containerd, *containerdConfig, error) {
	c, err := h.findContainerd()
	if err != nil {
		return c, nil, err
	}
	config, err := h.loadContainerdConfig(c.config)
	if err != nil {
		return c, nil, err
	}
	if f, name := config.disables("cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"); f != nil {
		return c, nil, absent("it runs no pods, as %s has %q in disabled_plugins", f.path, name)
	}
	return c, config, nil
}

func planContainerd(p *Plan) error {
	c, config, err := p.host.podRuntime()
	if err != nil {
		return err
	}
	runtime, err := c.version()
	if err != nil {
		return err
	}
	if refused, ok := errors.AsType[*refusal.Error](runtime.Check()); ok {
		// A host that only runs Docker may well have such a containerd.
		return absent("%s", refused.Detail)
	}
	config.wholeSections = strings.HasPrefix(runtime.Version, "1.")
	if err := errors.Join(config.check(), config.declareVersion()); err != nil {
		return err
	}
	if err := config.enableNRI(); err != nil {
		return err
	}
	if f := config.decider(cdiDirs); config.value(cdiDirs) != "" && !slices.ContainsFunc(f.settings.list(cdiDirs.in(f, "").key()), isCDIDir) {
		p.note("Add /var/run/cdi to cdi_spec_dirs in %s, or give mpsd one of its folders as -cdi-dir.", f.path)
	}
	for _, f := range config.files {
		if !config.wholeSections {
			f.text = strings.TrimPrefix(f.text, byteOrderMark) // containerd 2 won't start with one.
		}
		switch {
		case f.text == f.saved.text:
		case f.path == c.config && c.generator != "":
			err = planTemplate(p, c, f)
		case generated.MatchString(f.saved.text):
			err = byHand(f, "what generates it")
		default:
			err = p.write(f.path, f.text, c.reader(p.host))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func isCDIDir(dir string) bool {
	return slices.Contains([]string{"/run/cdi", "/var/run/cdi"}, filepath.Clean(dir))
}

// check refuses what the operator has ruled out on purpose.
func (c *containerdConfig) check() error {
	if f, name := c.disables("nri", NRIPlugin); f != nil {
		return fmt.Errorf("mpshare needs NRI; take %q out of disabled_plugins in %s", name, f.path)
	}
	if c.value(hooksRejected) == "true" {
		return fmt.Errorf("mpshare adds a hook to the containers that have shares; take %s out of %s", hooksRejected.name, c.decider(hooksRejected).path)
	}
	return nil
}

// declareVersion gives the main file a version, where that can't change what it means. Version 1 has other names for plugins.
func (c *containerdConfig) declareVersion() error {
	main := c.files[0]
	if main.version() >= 2 {
		return nil
	}
	for _, f := range c.files {
		if f.version() < 2 && (f.settings.has("plugins") || len(f.settings.list("disabled_plugins"))+len(f.settings.list("required_plugins")) > 0) {
			return fmt.Errorf("%s is in version 1 of containerd's format; add version = 2 if it has plugins' full names, "+
				"or replace it with what `containerd config migrate` prints", f.path)
		}
	}
	if c.wholeSections {
		return main.set(setting{"", "version", "2"})
	}
	return main.set(setting{"", "version", "3"})
}

func (c *containerdConfig) enableNRI() error {
	err := errors.Join(c.set(nriDisabled, "false", true), c.set(validator, "true", true))
	if err == nil && c.value(nriClosed) == "true" {
		err = c.set(nriClosed, "false", true)
	}
	// CDI is on by default from 2.0. In 1.7 a drop-in with CRI's section would hide what the operator later puts in theirs.
	if err == nil && (c.wholeSections || c.value(cdiEnabled) == "false") {
		err = c.set(cdiEnabled, "true", !c.wholeSections)
	}
	return err
}

// socket is where the plugin must connect, if that is not NRI's default.
func (c *containerdConfig) socket() (path string) {
	_ = json.Unmarshal([]byte(c.value(nriSocket)), &path)
	if slices.Contains([]string{"/run/nri/nri.sock", "/var/run/nri/nri.sock"}, filepath.Clean(path)) {
		return ""
	}
	return path
}

// generated matches the first line of a file that a program will write again.
var generated = regexp.MustCompile(`(?i)^\s*#.*(do not edit|k0s_managed=true)`)

// planTemplate adds to the template from which k3s and RKE2 make their file. As a template is not TOML, it only ever appends whole tables.
func planTemplate(p *Plan, c containerd, f *configFile) error {
	path := c.config + ".tmpl"
	if f.version() >= 3 {
		path = filepath.Join(filepath.Dir(c.config), "config-v3.toml.tmpl")
	}
	template, err := p.host.read(path)
	if err != nil {
		return err
	}
	if !template.exists {
		template.text = `{{ template "base" . }}` + "\n"
	}
	tables, appended := strings.CutPrefix(f.text, f.saved.text)
	switch {
	case appended && strings.Contains(template.text, tables):
		return nil // It has not been restarted since the last run.
	case !f.saved.exists || !appended || !strings.HasPrefix(strings.TrimSpace(tables), "[") || strings.Contains(template.text, NRIPlugin):
		return byHand(f, path+", then restart "+c.generator)
	}
	return p.write(path, template.text+tables, c.reader(p.host))
}

// byHand says what a generated file lacks.
func byHand(f *configFile, source string) error {
	saved, _ := parseTOML(f.saved.text)
	var lines []string
	for _, k := range saved.differences(f.settings) {
		lines = append(lines, "  "+string(k)+" = "+f.settings[k]+"\n")
	}
	slices.Sort(lines)
	return fmt.Errorf("%s is generated, so a change would not last. It needs:\n%sSet that in %s, and run this again", f.path, strings.Join(lines, ""), source)
}
