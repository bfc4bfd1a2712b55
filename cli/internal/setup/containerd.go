package setup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"mpshare.dev/mpshare/cli/internal/podruntime"
	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
)

var (
	nriDisabled   = option{name: "disable"}
	nriClosed     = option{name: "disable_connections"}
	nriSocket     = option{name: "socket_path"}
	validator     = option{table: "default_validator", name: "enable"}
	hooksRejected = option{table: "default_validator", name: "reject_oci_hook_adjustment"}
	cdiEnabled    = option{cri: true, name: "enable_cdi"}
	cdiDirs       = option{cri: true, name: "cdi_spec_dirs"}
)

// podRuntime returns the config of the containerd that runs this host's pods.
func (h Host) podRuntime() (*containerdConfig, error) {
	c := podruntime.Find(context.Background(), h.Root, h.Containerd, h.ContainerdConfig)
	_, noProgram := exec.LookPath(c.Program)
	switch {
	case c.Distribution != "" && !h.exists(c.EditedFile()):
		return nil, fmt.Errorf("%s has not written %s yet; start it once, or name its file with --containerd-config",
			c.Distribution, c.EditedFile())
	case noProgram != nil && c.Distribution+h.Containerd+h.ContainerdConfig == "":
		return nil, notApplicable("it is not on PATH; if this host has it, name the program with --containerd")
	}
	config, err := h.loadContainerdConfig(c)
	if err != nil {
		return nil, err
	}
	if f, name := config.disables("cri", podruntime.OldCRIPlugin, podruntime.CRIPlugin); f != nil {
		return nil, notApplicable("it runs no pods, as %s has %q in disabled_plugins; if another containerd does, start it first",
			f.path, name)
	}
	return config, nil
}

var versionWord = regexp.MustCompile(`\sv?(\d+\.\d+\.\d+)`)

// checkVersion asks the program, as the config doesn't say: containerd 2 reads the files of 1.7 too.
func (c *containerdConfig) checkVersion(ctx context.Context) error {
	out, err := c.runtime.Output(ctx, "--version")
	if err != nil {
		return fmt.Errorf("run %s --version: %w; name the program with --containerd", c.runtime.Program, err)
	}
	match := versionWord.FindStringSubmatch(string(out))
	if match == nil {
		return fmt.Errorf("%s --version prints no version: %q", c.runtime.Program, out)
	}
	c.v1 = strings.HasPrefix(match[1], "1.")
	if err := (api.Runtime{Name: "containerd", Version: match[1]}).Check(); err != nil {
		return notApplicable("%s", refusal.From(err).Detail) // A host that only runs Docker may well have such a containerd.
	}
	return nil
}

func planContainerd(p *Plan) error {
	ctx := context.Background()
	c, err := p.host.podRuntime()
	if err != nil {
		return err
	}
	if err := c.checkVersion(ctx); err != nil {
		return err
	}
	if err := errors.Join(c.checkAllowsPlugin(), c.declareVersion()); err != nil {
		return err
	}
	if err := errors.Join(c.enableNRI(), c.enableCDI()); err != nil {
		return err
	}
	if f := c.lastToSet(cdiDirs); c.value(cdiDirs) != "" && !slices.ContainsFunc(f.settings.list(cdiDirs.in(f, "").key()), isCDIDir) {
		p.note("Add /var/run/cdi to cdi_spec_dirs in %s, or give mpsd one of its folders as -cdi-dir.", f.path)
	}
	reload := restartUnit(p.host.unitInUse(c.runtime.Units))
	for _, f := range c.files {
		if !c.v1 {
			f.text = strings.TrimPrefix(f.text, byteOrderMark) // containerd 2 won't start with one.
		}
		switch {
		case f.text == f.saved.text:
		case f == c.files[0] && c.runtime.DataDir != "":
			err = planTemplate(p, f, c.runtime.Distribution, reload)
		case generated.MatchString(f.saved.text):
			err = manualEditError(f, "what generates it")
		default:
			err = p.write(f.path, f.text, reload)
		}
		if err != nil {
			return err
		}
	}
	if c.mergesCRI && len(p.changes) > 0 {
		p.note("k0s watches its drop-ins, and restarts its containerd by itself when one changes.")
	}
	return c.checkLoads(ctx)
}

func isCDIDir(dir string) bool {
	return slices.Contains([]string{"/run/cdi", "/var/run/cdi"}, filepath.Clean(dir))
}

// checkAllowsPlugin refuses what the operator has ruled out on purpose.
func (c *containerdConfig) checkAllowsPlugin() error {
	if f, name := c.disables("nri", podruntime.NRIPlugin); f != nil {
		return fmt.Errorf("mpshare needs NRI; take %q out of disabled_plugins in %s", name, f.path)
	}
	if c.value(hooksRejected) == "true" {
		return fmt.Errorf("mpshare adds a hook to the containers that have shares; take %s out of %s",
			hooksRejected.name, c.lastToSet(hooksRejected).path)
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
		listed := slices.Concat(f.settings.list("disabled_plugins"), f.settings.list("required_plugins"))
		if f.version() < 2 && (f.settings.has("plugins") || len(listed) > 0) {
			return fmt.Errorf("%s is in version 1 of containerd's format; add version = 2 if it has plugins' full names, "+
				"or replace it with what `containerd config migrate` prints", f.path)
		}
	}
	if c.v1 {
		return main.set(setting{"", "version", "2"})
	}
	return main.set(setting{"", "version", "3"})
}

func (c *containerdConfig) enableNRI() error {
	err := errors.Join(c.set(nriDisabled, "false"), c.set(validator, "true"))
	if err == nil && c.value(nriClosed) == "true" {
		err = c.set(nriClosed, "false")
	}
	return err
}

func (c *containerdConfig) enableCDI() error {
	if !c.v1 && c.value(cdiEnabled) != "false" {
		return nil // It is on by default from 2.0.
	}
	err, main := c.set(cdiEnabled, "true"), c.files[0]
	if err != nil || !c.v1 || c.runtime.DataDir != "" || generated.MatchString(main.text) {
		return err
	}
	// `nvidia-ctk runtime configure` writes its drop-in anew, from the CRI section of the main file.
	return main.set(cdiEnabled.in(main, "true"))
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
func planTemplate(p *Plan, f *configFile, distribution string, reload reloadCommand) error {
	path := f.path + ".tmpl"
	if f.version() >= 3 {
		path = filepath.Join(filepath.Dir(f.path), "config-v3.toml.tmpl")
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
	case !appended || !strings.HasPrefix(strings.TrimSpace(tables), "[") || strings.Contains(template.text, podruntime.NRIPlugin):
		return manualEditError(f, path+", then restart "+distribution)
	}
	return p.write(path, template.text+tables, reload)
}

// manualEditError says what a generated file lacks.
func manualEditError(f *configFile, source string) error {
	saved, _ := parseTOML(f.saved.text)
	var lines []string
	for _, k := range saved.differences(f.settings) {
		lines = append(lines, "  "+string(k)+" = "+f.settings[k]+"\n")
	}
	slices.Sort(lines)
	return fmt.Errorf("%s is generated, so a change would not last. It needs:\n%sSet that in %s, and run this again",
		f.path, strings.Join(lines, ""), source)
}
