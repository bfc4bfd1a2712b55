package hook

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	oci "github.com/opencontainers/runtime-spec/specs-go"

	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/refusal"
)

// nomadDevices is set by mpshare-nomad, which looks for it in the records.
const nomadDevices = "MPSHARE_GRANTED_NOMAD_DEVICES"

// wrap does its part of a call, and then execs the runtime, so that descriptors, signals and the exit status are the runtime's own.
func wrap(h host, runtime string, args []string) int {
	call := parseCall(args)
	program, err := findRuntime(runtime, os.Getenv("PATH")+":"+usualPath)
	if err == nil {
		err = h.intercept(call)
	}
	if err == nil {
		err = syscall.Exec(program, append([]string{program}, args...), os.Environ())
		err = fmt.Errorf("run %s: %w", program, err)
	}
	fmt.Fprintln(os.Stderr, errorLine(err))
	logError(call, errorLine(err))
	return 1
}

func (h host) intercept(call runtimeCall) error {
	if call.id == "" {
		return nil
	}
	id := call.holderID()
	switch call.verb {
	case "create", "run", "restore":
		return h.create(id, filepath.Join(call.bundle, specFile))
	case "exec":
		return h.exec(id, call.process)
	case "delete":
		// It follows a failed create. Without force it can fail, and if it works the poststop hook runs.
		if env, _ := h.records.read(id); env != nil && call.force {
			h.release(id)
		}
	}
	return nil
}

func (h host) create(id, specPath string) error {
	text, err := os.ReadFile(specPath)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // The runtime says so in its own words.
	} else if err != nil {
		return fmt.Errorf("read %s: %w", theSpec, err)
	}
	c, err := readContainer(text)
	if c == nil || err != nil {
		return err
	}
	granted, refused := c.decision()
	if refused != nil {
		return refused
	}
	if !granted {
		text, err = h.grant(c, id)
		if err != nil && c.dockerShouldRetry(id, refusal.From(err)) {
			return c.exitWithRefusal(specPath, refusal.From(err))
		} else if err != nil {
			return err
		}
		err = os.WriteFile(specPath, text, 0o600) // In place, which keeps its owner and label.
	}
	if err == nil {
		err = h.records.write(id, c.grantedEnv())
	}
	if err != nil {
		h.release(id)
		return fmt.Errorf("store the grant: %w", err)
	}
	return nil
}

// grantedEnv picks the grant's variables out of a spec that has it.
func (c *container) grantedEnv() []string {
	described := edits.Describe(&c.spec)
	env := described.Env
	if !described.Privileged { // There it is the container's own to set.
		env = edits.UnsetEnv(env, "CUDA_VISIBLE_DEVICES")
	}
	if devices := c.getenv(nomadDevices); devices != "" {
		env = append(env, nomadDevices+"="+devices)
	}
	return env
}

// exec gives a new process the grant's variables, as engines describe it from their own copy of the spec.
// Without a process file, the runtime takes them from the bundle.
func (h host) exec(id, processPath string) error {
	env, err := h.records.read(id)
	if err != nil || env == nil || processPath == "" {
		return err
	}
	text, err := os.ReadFile(processPath)
	if err == nil {
		text, err = rewrite(text, func(process *oci.Process) error {
			process.Env = edits.SetEnv(process.Env, env)
			return nil
		})
	}
	if err != nil {
		return fmt.Errorf("read the process to start: %w", err)
	}
	return os.WriteFile(processPath, text, 0o600)
}
