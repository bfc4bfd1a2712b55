package install

import (
	"fmt"
	"os"
	"slices"
	"strings"
)

// firstPIDNamespace is the machine's own, which Linux always numbers alike.
const firstPIDNamespace = "pid:[4026531836]"

func isSystemRoot(dir string) bool {
	a, errA := os.Stat(dir)
	b, errB := os.Stat("/")
	return errA == nil && errB == nil && os.SameFile(a, b)
}

// checkDisposable refuses a root where the driver's files would reach the machine itself.
func checkDisposable(root string) error {
	if _, err := os.Stat(root); err != nil || !isSystemRoot(root) {
		return err
	}
	// Whoever boots a machine that will be thrown away says so on the kernel's command line, as tests/vm does.
	cmdline, _ := os.ReadFile("/proc/cmdline")
	if slices.Contains(strings.Fields(string(cmdline)), "gpusim.disposable") {
		return nil
	}
	const refusal = "refusing to change /: %s; use bin/testnode, or --root"
	pids, _ := os.Readlink("/proc/self/ns/pid")
	ours, _ := os.Readlink("/proc/self/ns/mnt")
	inits, _ := os.Readlink("/proc/1/ns/mnt")
	if pids == firstPIDNamespace && ours == inits {
		return fmt.Errorf(refusal, "this is not a private mount namespace")
	}
	mounts, err := os.ReadFile("/proc/self/mounts")
	if err != nil {
		return err
	}
	types := map[string]string{}
	for line := range strings.Lines(string(mounts)) {
		if fields := strings.Fields(line); len(fields) > 2 {
			types[fields[1]] = fields[2]
		}
	}
	if types["/usr"] != "overlay" || types["/dev"] != "tmpfs" || types["/run"] != "tmpfs" {
		return fmt.Errorf(refusal, "it needs a private mount namespace with an overlay on /usr and a tmpfs on /dev and /run")
	}
	return nil
}
