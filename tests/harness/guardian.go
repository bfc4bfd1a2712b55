package harness

import (
	"strings"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/proc"
)

const uvmPath = "/dev/nvidia-uvm"

// IsGuarded asks the kernel, and not mpsd, whether a guardian has copies of a simulated client's device and its socket to MPS.
func IsGuarded(guardian, client int) bool {
	held, _ := proc.Handle{ID: proc.ID{PID: guardian}}.Descriptors() // Here and below: one that has ended has none.
	own, _ := proc.Handle{ID: proc.ID{PID: client}}.Descriptors()
	var device, socket bool
	for fd, link := range own {
		for copied := range held {
			if held[copied] != link {
				continue
			}
			const sameFile = 0 // KCMP_FILE
			order, _, errno := unix.Syscall6(unix.SYS_KCMP, uintptr(guardian), uintptr(client), sameFile, uintptr(copied), uintptr(fd), 0)
			same := errno == 0 && order == 0
			device, socket = device || same && link == uvmPath, socket || same && strings.HasPrefix(link, "socket:")
		}
	}
	return device && socket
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
