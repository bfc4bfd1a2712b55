package proc

import (
	"fmt"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/text"
)

// WriteStderr writes a line to the process's standard error, which for a container's
// first process is the container's log. It reports whether the line was written.
//
// A tenant chooses what that descriptor is, and we are root. So only an unnamed
// pipe, a pseudo-terminal, or a FIFO that the process itself can write to is opened.
// Even a look at it blocks on a stalled FUSE or NFS mount, so the line is given up after a moment.
func (id ID) WriteStderr(line string) bool {
	if stderrCalls.stuck.Load() >= maxStuckWrites {
		return false
	}
	written, _ := within(&stderrCalls, id.PID, func() (bool, error) { return id.writeStderr(line), nil })
	return written
}

// maxStuckWrites bounds the threads that a stalled mount keeps, as they outlast the processes that were written to.
const maxStuckWrites = 128

func (id ID) writeStderr(line string) bool {
	link := fmt.Sprintf("/proc/%d/fd/2", id.PID)
	pinned, err := unix.Open(link, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(pinned) }()
	if !id.Alive() || !isLog(link, pinned) {
		return false
	}
	fd, err := unix.Open(fmt.Sprintf("/proc/self/fd/%d", pinned), unix.O_WRONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(fd) }()
	_, err = unix.Write(fd, []byte(text.Clean(line)+"\n"))
	return err == nil
}

func isLog(link string, pinned int) bool {
	var file, opened, again unix.Stat_t
	var fs unix.Statfs_t
	if unix.Fstat(pinned, &file) != nil || unix.Fstatfs(pinned, &fs) != nil {
		return false
	}
	switch file.Mode & unix.S_IFMT {
	case unix.S_IFCHR:
		return fs.Type == unix.DEVPTS_SUPER_MAGIC && unix.Major(file.Rdev) != ptmxMajor
	case unix.S_IFIFO:
		// The link's own mode shows how the process opened it.
		return fs.Type == unix.PIPEFS_MAGIC || unix.Lstat(link, &opened) == nil && opened.Mode&unix.S_IWUSR != 0 &&
			unix.Stat(link, &again) == nil && again.Dev == file.Dev && again.Ino == file.Ino
	}
	return false
}

const ptmxMajor = 5
