package hook

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"

	oci "github.com/opencontainers/runtime-spec/specs-go"

	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/refusal"
)

// precreate is podman's stage of that name: a filter on the spec.
func precreate(h host, in io.Reader, out io.Writer) error {
	text, err := io.ReadAll(in)
	if err != nil {
		return fmt.Errorf("read %s: %w", theSpec, err)
	}
	text, err = h.filter(text)
	if err != nil {
		return err
	}
	_, err = out.Write(text)
	return err
}

func (h host) filter(text []byte) ([]byte, error) {
	c, err := readContainer(text)
	if c == nil || err != nil {
		return text, err
	}
	if granted, refused := c.decision(); granted || refused != nil { // The hook's file is in two folders.
		return text, nil
	}
	id, err := c.podmanID()
	if err == nil {
		text, err = h.grant(c, id)
	}
	if err != nil {
		return withRefusal(c.text, refusal.From(err))
	}
	return text, nil
}

var (
	podmanCgroup = regexp.MustCompile(`libpod.*([0-9a-f]{64})$`)
	podmanMount  = regexp.MustCompile(`([0-9a-f]{64})/userdata/\.containerenv$`)
)

// podmanID finds the container's id, which this stage isn't told, in paths that podman made from it.
func (c *container) podmanID() (string, error) {
	if match := podmanCgroup.FindStringSubmatch(c.cgroup()); match != nil {
		return match[1], nil
	}
	for _, mount := range c.spec.Mounts {
		if match := podmanMount.FindStringSubmatch(mount.Source); match != nil {
			return match[1], nil
		}
	}
	return "", refusal.New(refusal.InvalidRequest,
		"the spec doesn't show the container's id to the precreate hook; use `podman --runtime mpshare`")
}

// withRefusal returns a spec whose first hook fails with the refusal. podman drops what precreate prints, but shows the runtime's error.
func withRefusal(text []byte, refused *refusal.Error) ([]byte, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("%w (and the hook can't find itself: %w)", refused, err)
	}
	return rewrite(text, func(spec *oci.Spec) error {
		if spec.Hooks == nil {
			spec.Hooks = &oci.Hooks{}
		}
		hook := oci.Hook{Path: self, Args: []string{edits.GateProgram, stageRefuse, string(refused.Reason), refused.Detail}}
		spec.Hooks.CreateRuntime = slices.Insert(spec.Hooks.CreateRuntime, 0, hook)
		return nil
	})
}

// parseRefusal returns the refusal that withRefusal put in a hook's arguments, or nil.
func parseRefusal(args []string) error {
	if len(args) != 4 || args[0] != edits.GateProgram || args[1] != stageRefuse {
		return nil
	}
	return &refusal.Error{Reason: refusal.Reason(args[2]), Detail: args[3]}
}
