package setup

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

const (
	nomadDir = "/etc/nomad.d"
	// nomadDropIn is read first, so that a block of the operator's replaces ours and not the reverse.
	nomadDropIn = nomadDir + "/00-mpshare.hcl"
	nomadPlugin = "mpshare-nomad"
)

const nomadDockerBlock = `
# A plugin "docker" block in another file replaces this one, and must then list mpshare itself.
plugin "docker" {
  config {
    allow_runtimes = ["runc", "nvidia", "mpshare"]
  }
}
`

// These read both HCL and JSON, as far as setup needs to. It edits none of the operator's files.
var (
	hclComment          = regexp.MustCompile(`(?m)^[ \t]*(#|//).*$|(?s:^[ \t]*/\*.*?\*/)`)
	nomadFolder         = regexp.MustCompile(`\b(data_dir|plugin_dir)"?\s*[=:]\s*"([^"]*)"`)
	nomadDocker         = regexp.MustCompile(`"docker"\s*:?\s*\[?\s*\{|\bplugin\s+docker\s*\{`)
	nomadOldDocker      = regexp.MustCompile(`"docker\.[a-z_.]+"\s*[=:]`)
	nomadRuntimeAllowed = regexp.MustCompile(`\ballow_runtimes"?\s*[=:]\s*\[[^\]]*"mpshare"`)
	nomadPluginBlock    = regexp.MustCompile(`"` + nomadPlugin + `"\s*:?\s*\[?\s*\{`)
)

// nomadConfig is what the agent's files come to.
type nomadConfig struct {
	// pluginDir is empty if the files don't say.
	pluginDir string
	// dockerFile is the last file to configure the Docker driver, which is the one that counts.
	dockerFile string
	// optionsFile configures it in the old way, with client options. Nomad drops those if there is a block.
	optionsFile       string
	allowed, declared bool
}

func (h Host) readNomad(except string) (config nomadConfig, err error) {
	folders := map[string]string{}
	for _, path := range h.filesIn(nomadDir, ".hcl", ".json") {
		file, err := h.read(path)
		if err != nil {
			return config, err
		} else if path == except {
			continue
		}
		text := hclComment.ReplaceAllString(file.text, "")
		for _, match := range nomadFolder.FindAllStringSubmatch(text, -1) {
			folders[match[1]] = match[2]
		}
		if nomadDocker.MatchString(text) {
			config.dockerFile, config.allowed = path, nomadRuntimeAllowed.MatchString(text)
		}
		if nomadOldDocker.MatchString(text) {
			config.optionsFile = path
		}
		config.declared = config.declared || nomadPluginBlock.MatchString(text)
	}
	if dir := cmp.Or(folders["plugin_dir"], filepath.Join(folders["data_dir"], "plugins")); filepath.IsAbs(dir) {
		config.pluginDir = dir
	}
	return config, nil
}

func planNomad(p *Plan) error {
	program, err := p.host.engineProgram("nomad", nomadPlugin)
	if err != nil {
		return err
	}
	config, err := p.host.readNomad(nomadDropIn)
	if err != nil {
		return err
	}
	if config.pluginDir == "" {
		return notApplicable("no file in %s gives an absolute data_dir or plugin_dir, so no agent seems to run here", nomadDir)
	}
	text := "# Written by `mpshare setup`.\n" + fmt.Sprintf("plugin %q {}\n", nomadPlugin)
	switch {
	case config.dockerFile == "" && config.optionsFile != "":
		p.note(`Move the "docker.*" options of %s into a plugin "docker" block, with allow_runtimes = ["runc", "nvidia", "mpshare"]. `+
			`Nomad ignores them beside one.`, config.optionsFile)
	case config.dockerFile == "":
		text += nomadDockerBlock
	case !config.allowed:
		p.note(`Add "mpshare" to allow_runtimes in the plugin "docker" block of %s. Its default is ["runc", "nvidia"].`, config.dockerFile)
	}
	if err := p.write(nomadDropIn, text, restartUnit("nomad")); err != nil {
		return err
	}
	return planLauncher(p, filepath.Join(config.pluginDir, nomadPlugin), program)
}

// planLauncher puts a script in Nomad's plugin folder. Unlike a copy, it follows an upgrade.
func planLauncher(p *Plan, path, program string) error {
	info, err := os.Stat(p.host.path(path))
	if err == nil && p.journal.index(path) < 0 {
		return nil // The operator has put the plugin there.
	}
	if err != nil || info.Mode()&0o111 == 0 {
		p.after = append(p.after, step{"chmod 755 " + path, func(context.Context) error { return os.Chmod(p.host.path(path), 0o755) }})
	}
	return p.write(path, "#!/bin/sh\nexec '"+strings.ReplaceAll(program, "'", `'\''`)+"' \"$@\"\n", restartUnit("nomad"))
}

// Nomad says how the agent's config knows mpshare. A host with the CLI alone has no agent.
func (h Host) Nomad() (Registration, error) {
	config, err := h.readNomad("")
	r := Registration{Installed: h.hasEngine("nomad") && (err != nil || config.pluginDir != "")}
	if !config.allowed {
		r.Missing = append(r.Missing, "mpshare in the Docker driver's allow_runtimes")
	}
	if config.declared {
		r.Programs = append(r.Programs, filepath.Join(config.pluginDir, nomadPlugin))
	} else {
		r.Missing = append(r.Missing, "the plugin "+nomadPlugin)
	}
	return r, err
}
