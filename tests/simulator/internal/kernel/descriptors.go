package kernel

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/proc"
)

// keptPoll is how soon the release of a dead client's last descriptor is noticed, if no request comes first.
const keptPoll = 10 * time.Millisecond

// descriptor is one of those without which the driver tears a client down: that of /dev/nvidia-uvm, or its socket
// to MPS. No driver serves the device, so the module can't be told of its release. It keeps a copy, and looks for others.
type descriptor struct {
	own int
	// pid and fd are where another copy was last seen.
	pid, fd int
}

// copyDescriptors takes a list of the client's own numbers for them.
func (s *session) copyDescriptors(list string) {
	pidfd, err := unix.PidfdOpen(s.PID, 0)
	if err != nil {
		return
	}
	defer func() { _ = unix.Close(pidfd) }()
	for word := range strings.FieldsSeq(list) {
		number, _ := strconv.Atoi(word)
		if own, err := unix.PidfdGetfd(pidfd, number, 0); err == nil {
			s.descriptors = append(s.descriptors, &descriptor{own: own})
		}
	}
}

func (s *session) closeDescriptors() {
	for _, d := range s.descriptors {
		_ = unix.Close(d.own)
	}
	s.descriptors = nil
}

// isKept reports whether other processes keep a dead client's contexts alive.
func (s *session) isKept() bool {
	if len(s.contexts()) == 0 || len(s.descriptors) == 0 {
		return false
	}
	// A search can miss a copy that is replaced as it goes, so it is made twice.
	return !slices.ContainsFunc(s.descriptors, func(d *descriptor) bool {
		return !d.isAt(d.pid, d.fd) && !d.search() && !d.search()
	})
}

func (d *descriptor) isAt(pid, fd int) bool {
	const sameFile = 0 // KCMP_FILE
	order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(os.Getpid()), uintptr(pid), sameFile, uintptr(d.own), uintptr(fd), 0)
	return errno == 0 && order == 0
}

// search looks outside containers only. A client's own children keep its connection open too.
func (d *descriptor) search() bool {
	for _, pid := range numbersIn("/proc") {
		if pid == os.Getpid() || !proc.SharesNamespace(pid, "pid") {
			continue
		}
		for _, fd := range numbersIn(fmt.Sprintf("/proc/%d/fd", pid)) {
			if d.isAt(pid, fd) {
				d.pid, d.fd = pid, fd
				return true
			}
		}
	}
	return false
}

func numbersIn(dir string) (numbers []int) {
	entries, _ := os.ReadDir(dir) // A process that has ended has none.
	for _, entry := range entries {
		if n, err := strconv.Atoi(entry.Name()); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers
}
