package main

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

// descriptor is one of a client's, for a GPU's device or a socket.
type descriptor struct {
	fd int
	// what is a device's path, or a socket's type and peer.
	what   string
	device bool
	// needed means that it is a device, or a Unix socket whose peer would notice its end.
	needed bool
}

// copyOf returns the kit's own copy of one of the client's descriptors.
func (c *client) copyOf(fd int) (int, error) {
	pidfd, err := unix.PidfdOpen(c.pid, 0)
	if err != nil {
		return -1, os.NewSyscallError("pidfd_open", err)
	}
	defer unix.Close(pidfd)
	copied, err := unix.PidfdGetfd(pidfd, fd, 0)
	return copied, os.NewSyscallError("pidfd_getfd", err)
}

func linksOf(pid int) (map[int]string, error) {
	return proc.Handle{ID: proc.ID{PID: pid}}.Descriptors()
}

func (c *client) descriptors() (all []descriptor) {
	if err := proc.CanCopyDescriptors(); err != nil {
		c.t.skip("this machine doesn't let a process copy another's descriptors: " + err.Error())
	}
	links, err := linksOf(c.pid)
	if !c.t.ok(err) {
		return nil
	}
	for _, fd := range slices.Sorted(maps.Keys(links)) {
		if strings.HasPrefix(links[fd], "/dev/nvidia") {
			all = append(all, descriptor{fd: fd, what: links[fd], device: true, needed: true})
		} else if strings.HasPrefix(links[fd], "socket:") {
			copied, err := c.copyOf(fd)
			if errors.Is(err, unix.EBADF) || !c.t.ok(err) { // With that error, it has just been closed.
				continue
			}
			what, connected := describeSocket(copied)
			_ = unix.Close(copied)
			all = append(all, descriptor{fd: fd, what: what, needed: connected})
		}
	}
	return all
}

func describeSocket(fd int) (what string, connected bool) {
	option := func(name int) int {
		value, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, name) // Every socket has these.
		return value
	}
	if domain := option(unix.SO_DOMAIN); domain != unix.AF_UNIX {
		return fmt.Sprint("socket of family ", domain), false
	}
	types := map[int]string{unix.SOCK_STREAM: "stream", unix.SOCK_DGRAM: "datagram", unix.SOCK_SEQPACKET: "seqpacket"}
	what = types[option(unix.SO_TYPE)] + " socket"
	if option(unix.SO_ACCEPTCONN) != 0 {
		return "listening " + what, false
	}
	if _, err := unix.Getpeername(fd); err != nil {
		return "unconnected " + what, false
	}
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return what + " to an unknown peer", true
	}
	info, _ := proc.Lookup(int(peer.Pid)) // A peer that has gone has no name.
	return fmt.Sprintf("%s to %q (pid %d)", what, info.Name, peer.Pid), true
}

// hold takes copies of the descriptors, as a guardian does.
func (c *client) hold(list []descriptor) (release func()) {
	var copies []int
	for _, d := range list {
		if copied, err := c.copyOf(d.fd); c.t.ok(err) {
			copies = append(copies, copied)
		}
	}
	return func() {
		for _, fd := range copies {
			_ = unix.Close(fd)
		}
	}
}

// guardedBy sorts the client's descriptors into those whose open file the guardian has too, and the rest.
func (c *client) guardedBy(guardian int) (copied, passedOver []descriptor) {
	const compareFiles = 0
	theirs, err := linksOf(guardian)
	c.t.ok(err)
	for _, d := range c.descriptors() {
		same := slices.ContainsFunc(slices.Collect(maps.Keys(theirs)), func(fd int) bool {
			order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(c.pid), uintptr(guardian), compareFiles, uintptr(d.fd), uintptr(fd), 0)
			if errno != 0 && errno != unix.EBADF {
				c.t.skip("this machine doesn't let the kit compare descriptors: kcmp: " + errno.Error())
			}
			return errno == 0 && order == 0
		})
		if same {
			copied = append(copied, d)
		} else {
			passedOver = append(passedOver, d)
		}
	}
	return copied, passedOver
}

func isDevice(d descriptor) bool { return d.device }

func isNeeded(d descriptor) bool { return d.needed }

// describe counts descriptors that are alike.
func describe(list []descriptor) string {
	if len(list) == 0 {
		return "none"
	}
	count := map[string]int{}
	for _, d := range list {
		count[d.what]++
	}
	var parts []string
	for _, what := range slices.Sorted(maps.Keys(count)) {
		parts = append(parts, fmt.Sprint(count[what], " ", what))
	}
	return strings.Join(parts, ", ")
}
