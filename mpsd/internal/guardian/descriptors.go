package guardian

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/proc"
)

var errNoDescriptors = errors.New("it has no descriptor of a GPU")

// filter says which descriptors are copied. A copy of any other would keep a port bound, a lock taken or a pipe open.
type filter struct {
	// devicePrefix begins the devices' paths, and peerPrefix the names of the processes whose sockets count.
	devicePrefix, peerPrefix string
}

var gpuDescriptors = filter{devicePrefix: "/dev/nvidia", peerPrefix: "nvidia-cuda-mps"}

// maxCopies keeps one client from using up the guardian's descriptors. A real one had 22, and opens those that matter first.
const maxCopies = 512

// copyFrom returns copies of a client's descriptors that pass the filter. With an error, it returns those that it got.
func (f filter) copyFrom(client proc.Handle) (copies []int, err error) {
	links, err := client.Descriptors()
	if err != nil {
		return nil, asGone(err)
	}
	hasDevice := false
	for _, fd := range slices.Sorted(maps.Keys(links)) {
		isDevice := strings.HasPrefix(links[fd], f.devicePrefix)
		if len(copies) == maxCopies || !isDevice && !isUnixSocket(client.PID, fd, links[fd]) {
			continue
		}
		copied, err := client.Copy(fd)
		switch {
		case errors.Is(err, unix.EBADF): // It has just been closed.
		case err != nil:
			return copies, asGone(err)
		case f.passes(copied, client.PID):
			copies, hasDevice = append(copies, copied), hasDevice || isDevice
		default:
			go closeAll([]int{copied}) // The client may have put a file there whose close blocks.
		}
	}
	// A process loses all of its descriptors at once, so if it has some now, no copy is missing on that account.
	if left, _ := client.Descriptors(); !hasDevice || len(left) == 0 {
		return copies, errNoDescriptors
	}
	return copies, nil
}

func asGone(err error) error {
	if errors.Is(err, unix.ESRCH) || errors.Is(err, os.ErrNotExist) {
		return errNoDescriptors
	}
	return err
}

// isUnixSocket needs no copy, which would move a network socket into our cgroup's traffic class.
func isUnixSocket(pid, fd int, link string) bool {
	if !strings.HasPrefix(link, "socket:") {
		return false
	}
	protocol := make([]byte, 32)
	_, err := unix.Getxattr(fmt.Sprintf("/proc/%d/fd/%d", pid, fd), "system.sockprotoname", protocol)
	return err == nil && strings.HasPrefix(string(protocol), "UNIX")
}

// passes judges the copy, as the client can change what its own number stands for.
func (f filter) passes(fd, client int) bool {
	link, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
	if strings.HasPrefix(link, f.devicePrefix) {
		var file unix.Statx_t
		err := unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &file)
		return err == nil && file.Mode&unix.S_IFMT == unix.S_IFCHR
	}
	option := func(name int) int {
		value, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, name) // It is 0 for what is no socket.
		return value
	}
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil || option(unix.SO_ACCEPTCONN) != 0 {
		return false
	}
	// MPS's sockets carry packets. A pair that the client made, to hand one end to the server, names the client as its peer.
	if int(peer.Pid) == client {
		return option(unix.SO_TYPE) == unix.SOCK_SEQPACKET
	}
	info, err := proc.Lookup(int(peer.Pid))
	return err == nil && strings.HasPrefix(info.Name, f.peerPrefix)
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
