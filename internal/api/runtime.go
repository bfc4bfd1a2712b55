package api

import (
	"fmt"
	"strings"

	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/refusal"
)

// Runtime is the container runtime that the NRI plugin is connected to.
type Runtime struct {
	Name    string `json:"name"`
	Version string `json:"version"`
}

// Check refuses a runtime that can't give a pod its share. Its error is both a refusal and a problem.
// On a runtime or a version that it doesn't know, the gate finds out.
func (r Runtime) Check() error {
	var major, minor, patch int
	_, err := fmt.Sscanf(strings.TrimPrefix(r.Version, "v"), "%d.%d.%d", &major, &minor, &patch)
	numbered := err == nil
	switch r.Name {
	case "containerd", "v2": // Before 2.0.4, containerd 2 took its name from the end of its module's path.
		if numbered && (major == 2 && minor == 0 || major == 1 && (minor < 7 || minor == 7 && patch < 30)) {
			return runtimeError{problem.ContainerdVersion.New("containerd %s drops the GPUs that an NRI plugin adds", r.Version)}
		}
	case "cri-o":
		if numbered && major == 1 && minor < 34 {
			return runtimeError{problem.CRIO.New(
				"CRI-O %s drops the GPUs that an NRI plugin adds, and no later CRI-O is supported", r.Version)}
		}
		return runtimeError{problem.CRIO.New(
			"CRI-O %s is not supported: by default its pods have no sandbox process, by which mpsd knows that a pod still runs", r.Version)}
	}
	return nil
}

// runtimeError reads as a refusal to a pod, and as a problem to doctor.
type runtimeError struct{ problem *problem.Problem }

func (e runtimeError) Error() string   { return refusal.From(e.problem).Error() }
func (e runtimeError) Unwrap() []error { return []error{refusal.From(e.problem), e.problem} }
