package setup

import (
	"cmp"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"mpshare.dev/mpshare/internal/api"
)

// containerd is one installation of it.
type containerd struct {
	program, config string
	// units are the names that its service can have.
	units []string
	// generator is the distribution that writes config anew at each start, if one does.
	generator string
}

const (
	k3sDir      = "/var/lib/rancher/k3s"
	rke2Dir     = "/var/lib/rancher/rke2"
	agentConfig = "/agent/etc/containerd/config.toml"
	microK8sDir = "/var/snap/microk8s/current/args"
	// upstreamProgram is where containerd's own tarball puts it. On Red Hat's systems, sudo's PATH lacks that folder.
	upstreamProgram = "/usr/local/bin/containerd"
)

// distributions bring a containerd of their own, which runs the pods even if the host has another.
var distributions = []containerd{
	{rke2Dir + "/bin/containerd", rke2Dir + agentConfig, []string{"rke2-server", "rke2-agent"}, "RKE2"},
	{k3sDir + "/data/current/bin/containerd", k3sDir + agentConfig, []string{"k3s", "k3s-agent"}, "k3s"},
	// MicroK8s makes its containerd.toml from this file, which is the operator's to edit.
	{"/snap/microk8s/current/bin/containerd", microK8sDir + "/containerd-template.toml", []string{"snap.microk8s.daemon-containerd"}, ""},
}

func (h Host) findContainerd() (containerd, error) {
	found := containerd{config: cmp.Or(h.ContainerdConfig, "/etc/containerd/config.toml"), units: []string{"containerd"}}
	if found.program, _ = exec.LookPath("containerd"); found.program == "" && h.exists(upstreamProgram) {
		found.program = h.path(upstreamProgram)
	}
	for _, d := range distributions {
		if filepath.Dir(d.config) == filepath.Dir(h.ContainerdConfig) || h.ContainerdConfig == "" && h.exists(d.config) {
			found = d
			found.program = h.path(d.program)
			break
		}
		if h.ContainerdConfig == "" && d.generator != "" && h.exists("/etc/rancher/"+strings.ToLower(d.generator)+"/config.yaml") && found.program == "" {
			return found, fmt.Errorf("%s has not written %s yet; start it once, or name its file with --containerd-config", d.generator, d.config)
		}
	}
	if found.program = cmp.Or(h.Containerd, found.program); found.program != "" {
		return found, nil
	}
	if h.ContainerdConfig != "" {
		return found, fmt.Errorf("it is not on PATH; name the program with --containerd")
	}
	return found, absent("it is not on PATH; if this host has it, name the program with --containerd")
}

// reader restarts whichever of the service's names is enabled.
func (c containerd) reader(h Host) service {
	for _, unit := range c.units {
		if h.enabled(unit + ".service") {
			return restart(unit)
		}
	}
	return restart(c.units[0])
}

var versionWord = regexp.MustCompile(`\sv?(\d+\.\d+\.\d+)`)

// version asks the program, as the config doesn't say: containerd 2 reads the files of 1.7 too.
func (c containerd) version() (api.Runtime, error) {
	out, err := exec.Command(c.program, "--version").Output()
	if err != nil {
		return api.Runtime{}, fmt.Errorf("run %s --version: %w; name the program with --containerd", c.program, err)
	}
	match := versionWord.FindSubmatch(out)
	if match == nil {
		return api.Runtime{}, fmt.Errorf("%s --version prints no version: %q", c.program, out)
	}
	return api.Runtime{Name: "containerd", Version: string(match[1])}, nil
}
