package edits

import (
	"fmt"
	"slices"
	"strings"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/refusal"
)

// CanTakeGrant refuses a container, not yet edited, on which a grant wouldn't hold.
func (c Container) CanTakeGrant(name string) error {
	if claim := c.otherGPUClaim(); claim != "" {
		return refusal.New(refusal.InvalidRequest,
			"container %q asks for a share and also for nvidia.com/gpu (it has %q); drop one of the two", name, claim)
	}
	if len(c.DriverLimits) > 0 {
		return refusal.New(refusal.InvalidRequest,
			"container %q asks for a share and also sets %s; drop the variable, as the share sets the limit", name, c.DriverLimits[0])
	}
	for _, mount := range c.Mounts {
		if mount.ReadOnly && (mount.Destination == "/run" || mount.Destination == PipeRoot) {
			return refusal.New(refusal.InvalidRequest,
				"container %q has a read-only volume at %s, so MPS can't be mounted at %s; make it writable or move it",
				name, mount.Destination, pipePath(0))
		}
	}
	return nil
}

// CanTakeOwnServer is CanTakeGrant for the further mount of a share that has its own server.
func (c Container) CanTakeOwnServer(name string) error {
	if mount := c.mountAt("/tmp"); mount.ReadOnly {
		return refusal.New(refusal.InvalidRequest,
			"container %q has a read-only volume at /tmp, so its own MPS server can't be mounted at %s; make it writable or move it",
			name, DefaultPipePath)
	}
	return nil
}

// otherGPUClaim returns the sign that another plugin gave the container a GPU, if there is one.
func (c Container) otherGPUClaim() string {
	if len(c.Claims) > 0 {
		return slices.Min(c.Claims)
	}
	if len(c.Minors) > 0 && !c.Privileged {
		return fmt.Sprintf("/dev/nvidia%d", c.Minors[0])
	}
	if values := c.values(envNvidiaDevices); len(values) > 0 {
		if last := values[len(values)-1]; strings.Contains(last, "GPU-") || strings.Contains(last, "MIG-") {
			return envNvidiaDevices + "=" + last
		}
	}
	return ""
}

// Carries checks a final spec against its grant's edits and the minors of its GPUs, and says what differs.
func (c Container) Carries(edits cdi.ContainerEdits, minors []int) error {
	for _, variable := range edits.Env {
		name, want, _ := strings.Cut(variable, "=")
		// These limit nothing, and another release, which may have made the container, works them out differently.
		if strings.HasPrefix(name, envGrantedPrefix) {
			continue
		}
		values := c.values(name)
		if len(values) == 0 {
			return fmt.Errorf("%s is missing", name)
		}
		if got := values[len(values)-1]; got != want {
			return fmt.Errorf("%s is %q, not %q", name, got, want)
		}
	}
	for _, want := range (Grant{Edits: edits}).Spec().Mounts {
		if c.mountAt(want.Destination) != want {
			return fmt.Errorf("MPS's mount at %s is missing, changed or covered", want.Destination)
		}
	}
	for _, minor := range minors {
		if !slices.Contains(c.Minors, minor) {
			return fmt.Errorf("/dev/nvidia%d is missing, as when the runtime has CDI turned off", minor)
		}
	}
	for _, minor := range c.Minors {
		if !c.Privileged && !slices.Contains(minors, minor) {
			return fmt.Errorf("it has /dev/nvidia%d, which is not in its share", minor)
		}
	}
	return nil
}

// mountAt returns the mount that is seen at a path: the last one at or above it.
func (c Container) mountAt(destination string) Mount {
	for _, mount := range slices.Backward(c.Mounts) {
		if strings.HasPrefix(destination+"/", mount.Destination+"/") {
			return mount
		}
	}
	return Mount{}
}
