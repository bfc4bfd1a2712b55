package doctor

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"mpshare.dev/mpshare/cli/internal/hostproc"
	"mpshare.dev/mpshare/cli/internal/podruntime"
	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/problem"
)

// containerd is the one that runs pods.
type containerd podruntime.Process

// wantsPlugin reports whether pods may be run here. A host with Docker has a containerd that runs none.
func (f *facts) wantsPlugin() bool {
	if f.runs(pluginProgram) {
		return true
	}
	return f.containerd != nil && (!f.runs("dockerd") || f.containerd.Distribution != "" || f.runs("kubelet"))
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
	specDir := cmp.Or(hostproc.Flag(f.mpsdPID, "cdi-dir"), runCDIDir)
	return verdict(c.findings(specDir), fmt.Sprintf("%s, with NRI and CDI on in %s", c.Version, c.Config))
}

// findings checks the settings. specDir is where mpsd writes CDI specs.
func (c *containerd) findings(specDir string) (findings []*problem.Problem) {
	add := func(kind problem.Kind, cause, change string) {
		findings = append(findings, kind.New("%s", cause).WithRemedy("%s "+c.WhereToEdit, change, c.Config))
	}
	set := func(setting, section string) string {
		return fmt.Sprintf("set %s under [plugins.%q]", setting, section)
	}

	// setup knows which file has the last word. In 1.7 that can be a drop-in that doesn't have the key.
	const runSetup = "run `mpshare setup --restart containerd`, or "
	const unnoticed = ", so annotated pods start without their shares"
	nri := c.Settings.Plugins.NRI
	switch {
	case c.Settings.Disables(podruntime.NRIPlugin):
		add(problem.NRIDisabled, "NRI is among containerd's disabled_plugins"+unnoticed, "take it off that list")
	case nri.Disable:
		add(problem.NRIDisabled, "containerd has NRI turned off"+unnoticed, runSetup+set("disable = false", podruntime.NRIPlugin))
	case nri.DisableConnections:
		add(problem.NRIDisabled, "containerd takes no connections from NRI plugins"+unnoticed,
			runSetup+set("disable_connections = false", podruntime.NRIPlugin))
	case !c.Listening:
		findings = append(findings,
			problem.ContainerdNotRestarted.New("containerd's config has NRI on, but it does not listen on %s", nri.Socket))
	}
	if nri.Validator.Enable && nri.Validator.RejectHooks {
		add(problem.NRIRejectsHooks, "NRI's validator rejects the hook that every grant has", "remove reject_oci_hook_adjustment")
	}
	if timeout, err := time.ParseDuration(nri.RequestTimeout); err == nil && timeout > 0 && timeout < time.Second {
		add(problem.NRITimeoutShort,
			"containerd drops an NRI plugin after "+timeout.String()+", which can be before the plugin has refused",
			set(`plugin_request_timeout = "2s"`, podruntime.NRIPlugin))
	}

	enabled, section := c.Settings.Plugins.CRI.EnableCDI, podruntime.CRIPlugin
	if old := c.Settings.Plugins.OldCRI.EnableCDI; old != nil {
		enabled, section = old, podruntime.OldCRIPlugin
	}
	switch newer := c.newerCDIFile(); {
	case enabled != nil && !*enabled:
		add(problem.ContainerdCDIDisabled, "containerd has CDI turned off, so it can't give a container its GPU",
			runSetup+set("enable_cdi = true", section))
	case !c.readsSpecsIn(specDir):
		add(problem.ContainerdCDIDisabled, "containerd does not read CDI specs from "+specDir, "add that folder to cdi_spec_dirs")
	case newer != "" && c.Listening:
		findings = append(findings, problem.ContainerdNotRestarted.New("%s turns CDI on, but has changed since containerd started", newer))
	}
	return findings
}

// readsSpecsIn reports whether containerd reads the CDI specs in a folder. It is true if the settings couldn't be read.
func (c *containerd) readsSpecsIn(dir string) bool {
	canonical := func(dir string) string { return strings.TrimPrefix(filepath.Clean(dir), "/var") }
	dirs := slices.Concat(c.Settings.Plugins.CRI.SpecDirs, c.Settings.Plugins.OldCRI.SpecDirs)
	return c.Unread != "" || slices.ContainsFunc(dirs, func(read string) bool { return canonical(read) == canonical(dir) })
}

// newerCDIFile returns a file with enable_cdi that containerd 1.7, whose CDI is off by default, has not read yet.
func (c *containerd) newerCDIFile() string {
	const clockError = 100 * time.Millisecond // k3s writes its file just before it starts containerd.
	for _, path := range c.Settings.Imports {
		text, _ := os.ReadFile(hostproc.Root(c.ID.PID) + path)
		info, err := os.Stat(hostproc.Root(c.ID.PID) + path)
		if err == nil && strings.Contains(string(text), "enable_cdi") && time.Since(info.ModTime())+clockError < c.ID.Age() {
			return path
		}
	}
	return ""
}

func checkPlugin(f *facts) outcome {
	switch {
	case f.mpsdErr == nil && f.status.Plugin.Connected:
		runtime := f.status.Plugin.Runtime
		if err := runtime.Check(); err != nil {
			return found(problem.From(err, problem.ContainerdVersion))
		}
		if c := f.containerd; c != nil && c.Version != "" && runtime.Name == "containerd" && runtime.Version != c.Version {
			p := problem.PluginNotConnected.New("mpshare-nri is connected to containerd %s, but %s runs the pods",
				runtime.Version, c.Version)
			return found(p.WithRemedy("turn NRI off in the other containerd, which has taken the socket, and restart both"))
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
