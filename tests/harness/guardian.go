package harness

import (
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/proc"
)

// UVMDescriptor returns a process's descriptor of /dev/nvidia-uvm, which it has from its first CUDA call.
func UVMDescriptor(pid int) (fd int, found bool) {
	links, _ := proc.Handle{ID: proc.ID{PID: pid}}.Descriptors() // One that has ended has none.
	for fd, link := range links {
		if link == "/dev/nvidia-uvm" {
			return fd, true
		}
	}
	return 0, false
}

// IsGuarded asks the kernel, and not mpsd, whether a guardian has a copy of a client's descriptor.
func IsGuarded(guardian, client int) bool {
	uvm, found := UVMDescriptor(client)
	links, _ := proc.Handle{ID: proc.ID{PID: guardian}}.Descriptors() // As above.
	for fd := range links {
		const sameFile = 0 // KCMP_FILE
		order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(guardian), uintptr(client), sameFile, uintptr(fd), uintptr(uvm), 0)
		if found && errno == 0 && order == 0 {
			return true
		}
	}
	return false
}

// AwaitGuarded waits until mpsd's guardian holds a client.
func (n *Node) AwaitGuarded(client int) {
	n.t.Helper()
	n.Until("the guardian holds the client", func() bool {
		status, err := n.API.Status(n.Context())
		return err == nil && IsGuarded(status.Guardian.PID, client)
	})
}

// Guardians lists the guardians that are running, those of earlier mpsds included.
func Guardians() (pids []int) {
	all, _ := proc.All() // With no list, none is known.
	for _, p := range all {
		if p.Name == "mpsd-guardian" {
			pids = append(pids, p.PID)
		}
	}
	return pids
}
