// Package podruntime finds the containerd that runs a host's pods, and knows where each Kubernetes distribution keeps its own.
// It only reads: package setup edits the config, and package doctor judges it.
package podruntime

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"mpshare.dev/mpshare/cli/internal/hostproc"
	"mpshare.dev/mpshare/internal/proc"
)

// Containerd is one installation of containerd.
type Containerd struct {
	// Distribution is empty for the host's own containerd.
	Distribution string `json:"distribution,omitempty"`
	Program      string `json:"-"`
	Config       string `json:"config"`
	// Units are the names that its service can have.
	Units []string `json:"-"`
	// Source is a TOML file of the operator's, from which the distribution makes Config.
	Source string `json:"-"`
	// DropIns is a pattern for the files from which the distribution makes Config.
	DropIns string `json:"-"`
	// DataDir is set for k3s and RKE2, which keep Program and Config there and make Config from a Go template.
	DataDir string `json:"-"`
	// WhereToEdit says where a setting goes so that it lasts. Its %s is Config.
	WhereToEdit string `json:"-"`

	// pathPart is in the path of its program or config.
	pathPart string
}

const (
	rancherConfig = "/agent/etc/containerd/config.toml"
	rancherEdit   = "in the template beside %s, as that file is rewritten at each start, and restart "
)

var (
	rke2 = Containerd{
		Distribution: "RKE2", pathPart: "/rancher/rke2/", Units: []string{"rke2-server", "rke2-agent"},
		DataDir: "/var/lib/rancher/rke2", Program: "/bin/containerd", Config: rancherConfig, WhereToEdit: rancherEdit + "RKE2",
	}
	k3s = Containerd{
		Distribution: "k3s", pathPart: "/rancher/k3s/", Units: []string{"k3s", "k3s-agent"},
		DataDir: "/var/lib/rancher/k3s", Program: "/data/current/bin/containerd", Config: rancherConfig, WhereToEdit: rancherEdit + "k3s",
	}
	distributions = []Containerd{rke2, k3s, {
		Distribution: "k0s", pathPart: "/k0s/", Units: []string{"k0sworker", "k0scontroller"},
		Program: "/var/lib/k0s/bin/containerd", Config: "/etc/k0s/containerd.toml", DropIns: "/etc/k0s/containerd.d/*.toml",
		WhereToEdit: "in a file in /etc/k0s/containerd.d, or in %s if k0s doesn't manage that, and restart k0s",
	}, {
		Distribution: "MicroK8s", pathPart: "/microk8s/", Units: []string{"snap.microk8s.daemon-containerd"},
		Program: "/snap/microk8s/current/bin/containerd", Config: "/var/snap/microk8s/current/args/containerd.toml",
		Source:      "/var/snap/microk8s/current/args/containerd-template.toml",
		WhereToEdit: "in containerd-template.toml beside %s, and restart MicroK8s",
	}, {
		Distribution: "Talos", pathPart: "/etc/cri/", Units: []string{"containerd"}, Config: "/etc/cri/containerd.toml",
		WhereToEdit: "in /etc/cri/conf.d/20-customization.part of the machine config, which %s imports",
	}, {
		// containerd's own tarball puts the program there. On Red Hat's systems, sudo's PATH lacks that folder.
		Program: "/usr/local/bin/containerd", Config: "/etc/containerd/config.toml", Units: []string{"containerd"},
		WhereToEdit: "in %s or a file that it imports, and restart containerd",
	}}
)

// rancherPath matches the config or the program of k3s or RKE2, under any data-dir. k3s hides its containerd's arguments.
var rancherPath = regexp.MustCompile(`^(.+)/(agent/etc/containerd/[^/]+|data/[^/]+/bin/(k3s|containerd))$`)

// Identify returns the installation that has this program or config. Either may be empty. root goes before the paths that it looks at.
func Identify(root, program, config string) Containerd {
	c := distributions[slices.IndexFunc(distributions, func(d Containerd) bool { return strings.Contains(program+" "+config, d.pathPart) })]
	if match := rancherPath.FindStringSubmatch(cmp.Or(config, program)); match != nil {
		if c.DataDir == "" && exists(root+match[1]+rke2.Program) {
			c = rke2
		} else if c.DataDir == "" {
			c = k3s
		}
		c.DataDir, config = match[1], ""
	}
	c = c.withPaths(root)
	if onPath, err := exec.LookPath("containerd"); err == nil && c.Distribution == "" {
		c.Program = onPath
	}
	c.Program, c.Config = cmp.Or(program, c.Program), cmp.Or(config, c.Config)
	return c
}

func (c Containerd) withPaths(root string) Containerd {
	c.Program, c.Config = filepath.Join(root, c.DataDir, c.Program), filepath.Join(c.DataDir, c.Config)
	return c
}

// EditedFile is the file that leads to all of its settings: Source if it has one, or else Config.
func (c Containerd) EditedFile() string { return cmp.Or(c.Source, c.Config) }

// Find returns the containerd that runs pods, or will once it is started. program and config, if set, are the operator's word.
// A distribution's comes before the host's own, and one that is running before one that is only installed.
func Find(ctx context.Context, root, program, config string) Containerd {
	named := Identify(root, program, config)
	candidates := installedDistributions(root, program, exists(named.Program))
	if root == "" {
		all, _ := proc.All() // Without them, the files decide.
		if p := FindProcess(ctx, hostproc.Daemons(all)); p != nil && p.Distribution != "" {
			candidates = slices.Insert(candidates, 0, p.Containerd)
		} else if p != nil {
			candidates = append(candidates, p.Containerd)
		}
	}
	for _, c := range candidates {
		if c.Config == named.Config || config == "" && named.Distribution == "" {
			c.Program = cmp.Or(program, c.Program)
			return c
		}
	}
	return named
}

// installedDistributions goes by files. k3s or RKE2 that has never been started counts only on a host with no other containerd.
func installedDistributions(root, program string, hasOther bool) (installed []Containerd) {
	for _, c := range distributions[:len(distributions)-1] {
		text, err := os.ReadFile(root + "/etc" + c.pathPart + "config.yaml")
		configured := err == nil && c.DataDir != ""
		if configured {
			var file struct {
				DataDir string `yaml:"data-dir"`
			}
			_ = yaml.Unmarshal(text, &file) // The distribution reports a broken file.
			c.DataDir = cmp.Or(file.DataDir, c.DataDir)
		}
		c = c.withPaths(root)
		if exists(root+c.EditedFile()) && exists(cmp.Or(program, c.Program)) || configured && !hasOther {
			installed = append(installed, c)
		}
	}
	return installed
}

func exists(path string) bool {
	info, err := os.Stat(path)
	return err == nil && !info.IsDir()
}
