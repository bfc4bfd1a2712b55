package doctor

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"mpshare.dev/mpshare/cli/internal/setup"
	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/problem"
)

// wantsPlugin reports whether pods may be run here. A host with Docker has a containerd that runs none.
func (f *facts) wantsPlugin() bool {
	if f.runs(pluginProgram) {
		return true
	}
	return f.containerd != nil && (!f.runs("dockerd") || f.containerd.flavour.mark != "" || f.runs("kubelet"))
}

const noPods = "no containerd runs pods on this host"

func checkContainerd(f *facts) outcome {
	c := f.containerd
	switch {
	case !f.wantsPlugin():
		return skipped(noPods)
	case c == nil && f.mpsdErr == nil && f.status.Plugin.Connected:
		return skipped("doctor can't see its process")
	case c == nil:
		return found(problem.ContainerdDown.New("the NRI plugin is running, but no containerd that runs pods is"))
	}
	if err := (api.Runtime{Name: "containerd", Version: c.Version}).Check(); err != nil {
		return found(problem.From(err, problem.ContainerdVersion))
	}
	if c.Unread != "" {
		return found(problem.ContainerdUnreadable.New("%s", c.Unread))
	}
	specDir := runCDIDir
	if f.mpsdPID != 0 {
		specDir = cmp.Or(flagOf(f.mpsdPID, "cdi-dir"), specDir)
	}
	return verdict(c.findings(specDir), fmt.Sprintf("%s, with NRI and CDI on in %s", c.Version, c.Config))
}

// findings checks the settings. specDir is where mpsd writes CDI specs.
func (c *containerd) findings(specDir string) (findings []*problem.Problem) {
	add := func(p problem.Kind, cause, change string) {
		finding := p.New("%s", cause)
		finding.Remedy = change + " " + fmt.Sprintf(c.flavour.edit, c.Config)
		findings = append(findings, finding)
	}
	set := func(setting, section string) string {
		return fmt.Sprintf("set %s under [plugins.%q]", setting, section)
	}

	const unnoticed = ", so annotated pods start without their shares"
	nri := c.Settings.Plugins.NRI
	switch {
	case c.Settings.disables(setup.NRIPlugin):
		add(problem.NRIDisabled, "NRI is among containerd's disabled_plugins"+unnoticed, "take it off that list")
	case nri.Disable:
		add(problem.NRIDisabled, "containerd has NRI turned off"+unnoticed, "run `mpshare setup`, or "+set("disable = false", setup.NRIPlugin))
	case nri.DisableConnections:
		add(problem.NRIDisabled, "containerd takes no connections from NRI plugins"+unnoticed, set("disable_connections = false", setup.NRIPlugin))
	case !c.Listening:
		findings = append(findings, problem.ContainerdNotRestarted.New("containerd's config has NRI on, but it does not listen on %s", nri.Socket))
	}
	if nri.Validator.Enable && nri.Validator.RejectHooks {
		add(problem.NRIRejectsHooks, "NRI's validator rejects the hook that every grant has", "remove reject_oci_hook_adjustment")
	}
	if timeout, err := time.ParseDuration(nri.RequestTimeout); err == nil && timeout > 0 && timeout < time.Second {
		add(problem.NRITimeoutShort, "containerd drops an NRI plugin after "+timeout.String()+", which can be before the plugin has refused",
			set(`plugin_request_timeout = "2s"`, setup.NRIPlugin))
	}

	cri, section := c.Settings.Plugins.CRI, setup.CRIPlugin
	if cri.SpecDirs == nil && cri.EnableCDI == nil {
		cri, section = c.Settings.Plugins.OldCRI, setup.OldCRIPlugin
	}
	reads := func(dir string) bool {
		return strings.TrimPrefix(filepath.Clean(dir), "/var") == strings.TrimPrefix(filepath.Clean(specDir), "/var")
	}
	if cri.EnableCDI != nil && !*cri.EnableCDI {
		add(problem.ContainerdCDIDisabled, "containerd has CDI turned off, so it can't give a container its GPU", set("enable_cdi = true", section))
	} else if !slices.ContainsFunc(cri.SpecDirs, reads) {
		add(problem.ContainerdCDIDisabled, "containerd does not read CDI specs from "+specDir, "add that folder to cdi_spec_dirs")
	}
	return findings
}

func checkPlugin(f *facts) outcome {
	switch {
	case f.mpsdErr == nil && f.status.Plugin.Connected:
		runtime := f.status.Plugin.Runtime
		if err := runtime.Check(); err != nil {
			return found(problem.From(err, problem.ContainerdVersion))
		}
		return passed(fmt.Sprintf("connected to mpsd and to %s %s", runtime.Name, runtime.Version))
	case !f.wantsPlugin():
		return skipped(noPods)
	case !f.runs(pluginProgram):
		return found(problem.PluginDown.New("mpshare-nri is not running, so annotated pods get no share"))
	case f.mpsdErr != nil:
		return skipped("it is running, and refuses annotated pods until mpsd is back")
	}
	return found(problem.PluginNotConnected.New("mpshare-nri is running, but is not connected to both containerd and mpsd"))
}
