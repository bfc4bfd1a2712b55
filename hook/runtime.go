package hook

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	// wrapperName wraps runc, or else crun. With -NAME after it, it wraps NAME.
	wrapperName = "mpshare-runtime"
	// usualPath is searched after PATH, which podman leaves out of some calls.
	usualPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// findRuntime returns the path of the named runtime or, with no name, of runc or else crun.
func findRuntime(name, searchPath string) (string, error) {
	names := []string{"runc", "crun"}
	if name != "" {
		names = []string{name}
	}
	for _, name := range names {
		for _, dir := range filepath.SplitList(searchPath) {
			if !filepath.IsAbs(dir) { // The working directory can be a bundle.
				continue
			}
			if program, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
				return program, nil
			}
		}
	}
	return "", fmt.Errorf("%s finds no %s to wrap; install it, or link it into /usr/local/bin", wrapperName, strings.Join(names, " or "))
}
