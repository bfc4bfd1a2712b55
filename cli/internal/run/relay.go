package run

import (
	"os"
	"syscall"
	"time"
)

// groupSignalWindow is how far apart the launcher and the keeper may see one signal to their process group.
const groupSignalWindow = 200 * time.Millisecond

// signalTarget is the command, as relay sees it.
type signalTarget interface {
	// Signal fails if the command has ended.
	Signal(sig os.Signal) error
	// signalOrphans signals the processes that the command has left behind.
	signalOrphans(sig syscall.Signal)
	// inKeepersGroup reports whether a signal to the keeper's process group reaches the command.
	inKeepersGroup() bool
}

// relay gives the command the signals that were meant for it, until received is closed. received has the
// keeper's own signals. forwarded has the launcher's, and is closed when the launcher has gone.
//
// A signal to the whole process group, as Ctrl-C is, has reached the command already, and many programs
// take a second as "quit without saving". Go doesn't say who sent a signal, so one that both the keeper
// and the launcher got is taken for the group's. SIGTERM always passes, as mpsd sends it to the keeper alone.
func relay(command signalTarget, received <-chan os.Signal, forwarded <-chan syscall.Signal) {
	type delayedSignal struct {
		sig syscall.Signal
		at  time.Time
	}
	lastReceived, due := map[os.Signal]time.Time{}, make(chan delayedSignal)
	for {
		select {
		case sig, open := <-received:
			if !open {
				return
			}
			lastReceived[sig] = time.Now()
			if sig != syscall.SIGTERM {
				continue
			}
			if err := command.Signal(syscall.SIGTERM); err != nil {
				command.signalOrphans(syscall.SIGTERM)
			}
		case sig, open := <-forwarded:
			switch {
			case !open: // Only SIGKILL ends the launcher before the command, and that was meant for the command.
				_ = command.Signal(syscall.SIGKILL)
				forwarded = nil
			case sig == syscall.SIGTERM:
				_ = command.Signal(sig)
			default:
				delayed := delayedSignal{sig, time.Now()}
				time.AfterFunc(groupSignalWindow, func() { due <- delayed })
			}
		case delayed := <-due:
			if delayed.at.Sub(lastReceived[delayed.sig]) > groupSignalWindow || !command.inKeepersGroup() {
				_ = command.Signal(delayed.sig)
			}
		}
	}
}
