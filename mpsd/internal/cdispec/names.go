package cdispec

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
)

const nodeKind = "nvidia.com/gpu"

// Name is how runtimes know a GPU.
type Name struct {
	// Device is its CDI name, in the file Spec. Both are empty if it has none, and Missing then says why.
	Device, Spec string
	Missing      *problem.Problem
	// Stale says why the node's own spec is not used, if the node has one.
	Stale *problem.Problem
}

// Names returns each GPU's name by its UUID.
func (d *Dir) Names(library *gpu.Library, gpus []node.GPU) map[string]Name {
	names := map[string]Name{}
	var unnamed []string
	for _, g := range gpus {
		names[g.UUID] = d.nodesName(library, g)
		if names[g.UUID].Device == "" {
			unnamed = append(unnamed, g.UUID)
		}
	}
	if len(unnamed) == 0 {
		return names
	}
	// Ours has every GPU, so that a name that was handed out stays valid when the node's spec is repaired.
	missing := d.ensureOwn(library, gpus)
	for _, uuid := range unnamed {
		name := Name{Missing: missing, Stale: names[uuid].Stale}
		if missing == nil {
			name.Device, name.Spec = ownKind+"="+uuid, filepath.Join(d.path, ownFile)
		}
		names[uuid] = name
	}
	return names
}

// nodesName returns a GPU's name in the node's own spec, or why that spec can't be used, or neither if there is none.
func (d *Dir) nodesName(library *gpu.Library, g node.GPU) Name {
	device := d.cache.GetDevice(nodeKind + "=" + g.UUID)
	if device == nil {
		return Name{Stale: d.unreadableSpec()}
	}
	spec := device.GetSpec()
	if err := d.check(library.Install, g, spec.ContainerEdits, device.ContainerEdits); err != nil {
		return Name{Stale: staleSpec(spec.GetPath(), err)}
	}
	linkDevices(spec.ContainerEdits, device.ContainerEdits)
	return Name{Device: device.GetQualifiedName(), Spec: spec.GetPath()}
}

// unreadableSpec reports a file of NVIDIA's that runtimes pass over, as it is malformed or repeats another's devices.
func (d *Dir) unreadableSpec() *problem.Problem {
	failures := d.cache.GetErrors()
	for _, path := range slices.Sorted(maps.Keys(failures)) {
		if strings.HasPrefix(filepath.Base(path), "nvidia") && len(failures[path]) > 0 {
			return staleSpec(path, failures[path][0])
		}
	}
	return nil
}

func staleSpec(path string, cause error) *problem.Problem {
	return problem.CDISpecStale.New("%s is not used, as it doesn't fit this host: %v", path, cause).
		WithRemedy("other GPU containers may fail with it, so remove it, or run `nvidia-ctk cdi generate --output=%s`", path)
}
