// Package cdispec gives each GPU a CDI name, and writes the specs that carry a grant's edits. A GPU is
// named by the node's own spec while all that it says fits the host, and otherwise by one that mpsd makes.
package cdispec

import (
	"path/filepath"

	"tags.cncf.io/container-device-interface/pkg/cdi"
	specs "tags.cncf.io/container-device-interface/specs-go"
)

const (
	vendor = "mpshare.dev"
	// hookProgram is our build of NVIDIA's nvidia-cdi-hook, of the version that writes our spec.
	hookProgram = "mpshare-cdi-hook"
)

// Dir is the node's CDI specs.
type Dir struct {
	path  string
	hook  string
	cache *cdi.Cache

	// These are used by Names alone, which has one caller.
	own   ownSpec
	hooks hookChecker
}

// Open reads the node's specs, and writes its own in path. hookDir has mpshare-cdi-hook.
func Open(path, hookDir string) (*Dir, error) {
	cache, err := cdi.NewCache(cdi.WithSpecDirs(cdi.DefaultStaticDir, path))
	return &Dir{path: path, hook: filepath.Join(hookDir, hookProgram), cache: cache, hooks: hookChecker{}}, err
}

func (d *Dir) write(spec *specs.Spec, name string) (err error) {
	if spec.Version, err = specs.MinimumRequiredVersion(spec); err != nil {
		return err
	}
	return d.cache.WriteSpec(spec, name)
}
