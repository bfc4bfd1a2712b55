// Package hostproc reads how the host's daemons were started, from /proc.
package hostproc

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"mpshare.dev/mpshare/internal/proc"
)

// Daemons picks root's processes in this PID namespace: anyone else can copy a daemon's name.
func Daemons(all []proc.Info) []proc.Info {
	return slices.DeleteFunc(slices.Clone(all), func(p proc.Info) bool {
		uid, err := proc.UID(p.PID)
		return err != nil || uid != 0 || !proc.SharesNamespace(p.PID, "pid")
	})
}

// Root returns what to put before a path to see the file that the process sees.
func Root(pid int) string {
	if pid == 0 || proc.SharesNamespace(pid, "mnt") {
		return ""
	}
	return fmt.Sprintf("/proc/%d/root", pid)
}

// Flag returns the value of a process's flag, which goes by any of these names. It is empty if there is no such process.
func Flag(pid int, names ...string) (value string) {
	p, err := procfs.NewProc(pid)
	if err != nil {
		return ""
	}
	args, _ := p.CmdLine()
	for i, arg := range args {
		name, joined, hasValue := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		switch {
		case !strings.HasPrefix(arg, "-") || !slices.Contains(names, name):
		case hasValue:
			value = joined
		case i+1 < len(args):
			value = args[i+1]
		}
	}
	return value
}

// Program returns the path of a process's program, which an upgrade may have replaced.
func Program(pid int) string {
	path, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	return strings.TrimSuffix(path, " (deleted)")
}
