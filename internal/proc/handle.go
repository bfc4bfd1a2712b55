package proc

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Handle is a pidfd, which stays with its process whatever becomes of the pid.
type Handle struct {
	ID
	file *os.File
}

// Open fails with os.ErrProcessDone if the process has ended.
func (id ID) Open() (Handle, error) {
	fd, err := unix.PidfdOpen(id.PID, 0)
	if err != nil && !id.Alive() {
		return Handle{}, os.ErrProcessDone
	} else if err != nil {
		return Handle{}, os.NewSyscallError("pidfd_open", err)
	}
	h := Handle{id, os.NewFile(uintptr(fd), "pidfd")}
	if !id.Alive() {
		h.Close()
		return Handle{}, os.ErrProcessDone
	}
	return h, nil
}

// Close may be called while other calls are under way.
func (h Handle) Close() { _ = h.file.Close() }

func (h Handle) control(call func(pidfd int) error) (callErr error) {
	raw, err := h.file.SyscallConn()
	if err == nil {
		err = raw.Control(func(pidfd uintptr) { callErr = call(int(pidfd)) })
	}
	return errors.Join(err, callErr)
}

// Descriptors returns what each of the process's descriptors links to in /proc. It can block for as long as the process likes.
func (h Handle) Descriptors() (map[int]string, error) {
	dir := fmt.Sprintf("/proc/%d/fd/", h.PID)
	entries, err := os.ReadDir(dir)
	links := map[int]string{}
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if link, err := os.Readlink(dir + entry.Name()); err == nil { // Otherwise it has just been closed.
			links[fd] = link
		}
	}
	return links, err
}

// HasOpen reports whether a tenant's process is known to have a file open.
func HasOpen(pid int, path string) bool {
	links, _ := within(&descriptorCalls, pid, Handle{ID: ID{PID: pid}}.Descriptors) // With an error, nothing is known.
	return slices.Contains(slices.Collect(maps.Values(links)), path)
}

// Copy returns a descriptor of ours for the same open file as one of the process's.
func (h Handle) Copy(fd int) (copied int, err error) {
	err = h.control(func(pidfd int) (err error) {
		copied, err = unix.PidfdGetfd(pidfd, fd, 0)
		return os.NewSyscallError("pidfd_getfd", err)
	})
	return copied, err
}

// CanCopyDescriptors fails before Linux 5.6, and under a filter that denies the call.
func CanCopyDescriptors() error {
	self, err := Find(os.Getpid())
	if err != nil {
		return err
	}
	h, err := self.Open()
	if err != nil {
		return err
	}
	defer h.Close()
	copied, err := h.Copy(int(h.file.Fd()))
	if err != nil {
		return err
	}
	return unix.Close(copied)
}

// Succeeded reports whether the process is known to have exited with status 0.
// Before Linux 6.15, that is known only until its parent has waited for it.
func (h Handle) Succeeded() bool {
	const state, start, exitCode = 0, 19, 49 // Counted from the field after the name.
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", h.PID))
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) > exitCode && fields[state] == "Z" && fields[start] == strconv.FormatUint(h.Start, 10) {
		return fields[exitCode] == "0"
	}
	info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
	err := h.control(func(pidfd int) error { return unix.IoctlPidfdInfo(pidfd, &info) })
	return err == nil && info.Mask&unix.PIDFD_INFO_EXIT != 0 && info.Exit_code == 0
}
