package run

import (
	"encoding/gob"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/proc"
)

// receiveSignals returns the signals that the front passes on. It is closed when the front has gone.
func receiveSignals(in *gob.Decoder) <-chan syscall.Signal {
	passed := make(chan syscall.Signal)
	go func() {
		defer close(passed)
		for sig := syscall.Signal(0); in.Decode(&sig) == nil; {
			passed <- sig
		}
	}()
	return passed
}

// witnessWindow is how far apart the front and the keeper may see one signal to their group.
const witnessWindow = 200 * time.Millisecond

// relay gives the command the signals that were meant for it.
//
// One that went to the whole process group, as Ctrl-C does, has reached it already, and many programs
// take a second as "quit without saving". Go doesn't say who sent a signal, so the keeper is the
// witness: what it got too went to the group. SIGTERM always passes, as mpsd sends it to the keeper alone.
func relay(command proc.ID, own <-chan os.Signal, passed <-chan syscall.Signal) {
	type arrival struct {
		sig syscall.Signal
		at  time.Time
	}
	witnessed, due := map[syscall.Signal]time.Time{}, make(chan arrival)
	for {
		select { // A process that can't be signalled has ended.
		case got := <-own:
			if sig := got.(syscall.Signal); sig != syscall.SIGTERM {
				witnessed[sig] = time.Now()
			} else if command.Signal(sig) != nil {
				for _, orphan := range children() {
					_ = orphan.Signal(sig)
				}
			}
		case sig, open := <-passed:
			switch {
			case !open: // Only SIGKILL ends the front before the command, and that was meant for the command.
				_ = command.Signal(syscall.SIGKILL)
				passed = nil
			case sig == syscall.SIGTERM:
				_ = command.Signal(sig)
			default:
				a := arrival{sig, time.Now()}
				time.AfterFunc(witnessWindow, func() { due <- a })
			}
		case a := <-due:
			if group, _ := unix.Getpgid(command.PID); a.at.Sub(witnessed[a.sig]) > witnessWindow || group != unix.Getpgrp() {
				_ = command.Signal(a.sig)
			}
		}
	}
}
