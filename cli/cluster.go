package cli

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// clusterPrograms are two names of the one program that speaks to Kubernetes.
var clusterPrograms = []string{"mpshare-dra", "kubectl-mpshare"}

// clusterStatus hands the process over to that program, which it looks for beside this one and on PATH.
func clusterStatus(output format) error {
	self, _ := os.Executable() // Without it, PATH is enough.
	for _, name := range clusterPrograms {
		for _, candidate := range []string{filepath.Join(filepath.Dir(self), name), name} {
			if program, err := exec.LookPath(candidate); err == nil {
				return fmt.Errorf("run %s: %w", program, syscall.Exec(program, []string{program, "status", "-o", string(output)}, os.Environ()))
			}
		}
	}
	return fmt.Errorf("--cluster needs %s, which is neither beside mpshare nor on PATH; `make bin/mpshare-dra` builds it, and the image has it", clusterPrograms[0])
}
