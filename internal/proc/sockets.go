package proc

import (
	"fmt"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
)

// SocketPaths returns the files that the process's Unix sockets are bound to, as it names them.
func SocketPaths(pid int) ([]string, error) {
	p, err := open(pid)
	if err != nil {
		return nil, err
	}
	descriptors, err := p.FileDescriptorTargets()
	if err != nil {
		return nil, err
	}
	own, err := procfs.NewFS(fmt.Sprintf("/proc/%d", pid)) // Its net/ is that of the process's network namespace.
	if err != nil {
		return nil, err
	}
	sockets, err := own.NetUNIX()
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, socket := range sockets.Rows {
		if strings.HasPrefix(socket.Path, "/") && slices.Contains(descriptors, fmt.Sprintf("socket:[%d]", socket.Inode)) {
			paths = append(paths, socket.Path)
		}
	}
	return paths, nil
}
