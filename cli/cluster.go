package cli

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// execClusterProgram replaces this process with the one program that talks to Kubernetes.
// That has two names, and may be beside this one or on PATH.
func execClusterProgram(args ...string) error {
	self, _ := os.Executable() // Without it, PATH is enough.
	for _, name := range []string{"mpshare-dra", "kubectl-mpshare"} {
		for _, candidate := range []string{filepath.Join(filepath.Dir(self), name), name} {
			program, err := exec.LookPath(candidate)
			if err == nil {
				err = syscall.Exec(program, append([]string{program}, args...), os.Environ())
				return fmt.Errorf("run %s: %w", program, err)
			}
		}
	}
	return errors.New("this needs mpshare-dra, which is neither beside mpshare nor on PATH; " +
		"`make bin/mpshare-dra` builds it, and the image has it")
}

func clusterStatus(output format) error { return execClusterProgram("status", "-o", string(output)) }
