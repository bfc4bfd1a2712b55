package hook

import (
	"fmt"
	"slices"
	"strings"

	oci "github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/refusal"
)

// grant books the container's share, puts the grant in c.spec, and returns that as text. If it fails, nothing stays booked.
func (h host) grant(c *container, id string) ([]byte, error) {
	holder := holderOf(id)
	holder.Name = c.name(id)
	grant, err := h.book(api.BookRequest{Holder: holder, Annotations: c.request, Container: holder.Name, Spec: c.describe()})
	if err != nil {
		return nil, err
	}
	if grant == nil {
		return nil, refusal.New(refusal.NotReady, "mpsd neither granted nor refused the share; run the same version of every part")
	}
	text, err := rewrite(c.text, func(spec *oci.Spec) error {
		err := h.apply(grant, spec, id)
		c.spec = *spec
		return err
	})
	if err != nil {
		h.release(id)
	}
	return text, err
}

func (h host) apply(grant *edits.Grant, spec *oci.Spec, id string) error {
	cache, err := cdi.NewCache(cdi.WithSpecDirs(h.cdiDirs...), cdi.WithAutoRefresh(false))
	if err == nil {
		_, err = cache.InjectDevices(spec, grant.Devices...)
	}
	if err != nil {
		return fmt.Errorf("add the GPUs from the CDI specs in %s: %w; run `mpshare doctor`", strings.Join(h.cdiDirs, " and "), err)
	}

	// CDI replaces one variable of a name, and one mount that is spelt as its own. There can be more.
	isOurs := func(mount oci.Mount) bool {
		destination := edits.CleanPath(mount.Destination)
		return slices.ContainsFunc(grant.Edits.Mounts, func(ours *specs.Mount) bool { return ours.ContainerPath == destination })
	}
	spec.Mounts = slices.DeleteFunc(spec.Mounts, isOurs)
	if spec.Process != nil {
		spec.Process.Env = edits.UnsetEnv(spec.Process.Env, grant.Edits.Env...)
	}
	all := grant.Edits
	for _, gate := range grant.Edits.Hooks {
		// mpsd sees a container's process end. This is for one that never got as far as the gate.
		args := []string{edits.GateProgram, stageRelease, id}
		all.Hooks = append(all.Hooks, &specs.Hook{HookName: cdi.PoststopHook, Path: gate.Path, Args: args})
	}
	if err := (&cdi.ContainerEdits{ContainerEdits: &all}).Apply(spec); err != nil {
		return fmt.Errorf("apply the grant: %w", err)
	}
	for i, mount := range spec.Mounts {
		if isOurs(mount) { // MPS knows a client by its uid on the host, which must own the client's files.
			spec.Mounts[i].Options = slices.DeleteFunc(mount.Options, func(option string) bool { return option == "idmap" })
		}
	}
	return wrapNVIDIAHooks(spec)
}
