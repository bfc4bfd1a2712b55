// Package hook is mpshare's OCI front end: the programs that a container engine or runtime runs.
//
// The runtime wrapper and podman's precreate stage book a lone container's share
// and put the grant in its spec. The gate, which every grant carries, lets the
// container start. All decisions are mpsd's. A spec that asks for nothing is
// passed on as it came, with no call to mpsd.
package hook

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/version"
)

// The stages that are this package's own. The gate's arguments are in package edits.
const (
	stagePrecreate  = "precreate"
	stageRefuse     = "refuse"
	stageRelease    = "release"
	stageWithBundle = "with-bundle"
)

// Run runs a command line, program name included, and returns the exit status.
// Under the wrapper's name it returns only if it fails.
func Run(args []string) int {
	if suffix, ok := strings.CutPrefix(filepath.Base(args[0]), wrapperName); ok {
		return wrap(thisHost(), strings.TrimPrefix(suffix, "-"), args[1:])
	}
	err := runStage(thisHost(), append([]string{edits.GateProgram}, args[1:]...))
	switch {
	case errors.Is(err, errUsage):
		fmt.Fprintln(os.Stderr, err)
		return 2
	case err != nil:
		reportError(err)
		return 1
	}
	return 0
}

var errUsage = errors.New("mpshare-hook is run by container engines and runtimes; to register it, use `mpshare setup`")

func runStage(h host, args []string) error {
	if target, ok := edits.ParseGate(args); ok {
		return gate(context.Background(), h, target, os.Stdin)
	}
	if refused := parseRefusal(args); refused != nil {
		return refused
	}
	switch {
	case len(args) == 2 && args[1] == "--version":
		fmt.Println(version.Version)
		return nil
	case len(args) == 2 && args[1] == stagePrecreate:
		return precreate(h, os.Stdin, os.Stdout)
	case len(args) == 3 && args[1] == stageRelease:
		h.release(args[2])
		return nil
	case len(args) > 3 && args[1] == stageWithBundle:
		return runWithBundle(context.Background(), args[2], args[3], args[4:], os.Stdin)
	}
	return errUsage
}
