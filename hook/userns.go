package hook

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"

	oci "github.com/opencontainers/runtime-spec/specs-go"

	"mpshare.dev/mpshare/internal/edits"
)

func hasUserNamespace(spec *oci.Spec) bool {
	isUser := func(n oci.LinuxNamespace) bool { return n.Type == oci.UserNamespace }
	return spec.Linux != nil && slices.ContainsFunc(spec.Linux.Namespaces, isUser)
}

// nvidiaHook matches the paths of NVIDIA's hook programs, and of our build of one.
var nvidiaHook = regexp.MustCompile(`/(nvidia-ctk|(nvidia|mpshare)-cdi-hook)$`)

// wrapNVIDIAHooks has NVIDIA's hooks run by runWithBundle. They look up the container's root in its bundle,
// but they run in its user namespace, and podman's bundles are closed to that.
func wrapNVIDIAHooks(spec *oci.Spec) error {
	if !isPodman(spec) || !hasUserNamespace(spec) || spec.Hooks == nil || spec.Root == nil {
		return nil
	}
	self, err := os.Executable()
	for i, hook := range spec.Hooks.CreateContainer {
		if nvidiaHook.MatchString(hook.Path) {
			hook.Args = append([]string{edits.GateProgram, stageWithBundle, spec.Root.Path, hook.Path}, hook.Args...)
			hook.Path = self
			spec.Hooks.CreateContainer[i] = hook
		}
	}
	return err
}

// runWithBundle runs another hook on the container's state, with a temporary bundle that says only where the root is.
func runWithBundle(ctx context.Context, root, program string, args []string, stdin io.Reader) error {
	var state oci.State
	if err := json.NewDecoder(stdin).Decode(&state); err != nil {
		return fmt.Errorf("read the container's state: %w", err)
	}
	bundle, err := os.MkdirTemp("", edits.GateProgram)
	if err != nil {
		return fmt.Errorf("make a bundle for %s: %w", program, err)
	}
	defer func() { _ = os.RemoveAll(bundle) }()
	spec, _ := json.Marshal(oci.Spec{Root: &oci.Root{Path: root}})
	if err := os.WriteFile(filepath.Join(bundle, specFile), spec, 0o600); err != nil {
		return err
	}
	state.Bundle = bundle
	input, _ := json.Marshal(state)
	cmd := exec.CommandContext(ctx, program)
	cmd.Args, cmd.Stdin = args, bytes.NewReader(input)
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("run %s: %w: %s", program, err, bytes.TrimSpace(out))
	}
	return nil
}
