package run

import (
	"os"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// cancelSignals end a run that is still waiting for its share.
var cancelSignals = []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM}

// catchSignals catches the signals that are the command's to act on.
func catchSignals() chan os.Signal {
	caught := make(chan os.Signal, 32)
	signal.Notify(caught, withoutIgnored(slices.Concat(cancelSignals, []syscall.Signal{
		syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGABRT, syscall.SIGWINCH,
		syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU, syscall.SIGCONT,
	})...)...)
	return caught
}

// firstCancelSignal waits for one of cancelSignals, and drops the others.
func firstCancelSignal(caught <-chan os.Signal) syscall.Signal {
	for {
		sig := (<-caught).(syscall.Signal)
		if slices.Contains(cancelSignals, sig) {
			return sig
		}
	}
}

// withoutIgnored leaves out what the caller ignores, as nohup does, so that the command inherits that.
func withoutIgnored(signals ...syscall.Signal) (kept []os.Signal) {
	for _, sig := range signals {
		if !signal.Ignored(sig) {
			kept = append(kept, sig)
		}
	}
	return kept
}

// raise has the kernel act on a signal as if nothing caught it. Go's own defaults differ:
// it ignores SIGUSR1, and answers SIGSEGV with a stack trace and exit status 2.
func raise(sig syscall.Signal) {
	type sigaction [4]uint64 // All zeroes is the default action.
	const maskBytes = 8
	set := func(action, old *sigaction) { // It fails for SIGKILL and SIGSTOP, which have no other.
		_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig),
			uintptr(unsafe.Pointer(action)), uintptr(unsafe.Pointer(old)), maskBytes, 0, 0)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var old sigaction
	set(new(sigaction), &old)
	_ = unix.Tgkill(unix.Getpid(), unix.Gettid(), sig) // To this thread, so that it takes effect before the next line.
	set(&old, nil)
}

// exitBySignal ends this process by a signal: a shell stops its script only if Ctrl-C really killed the child.
// Where that can't be done, as in process 1, it returns the status that a shell would report.
func exitBySignal(sig syscall.Signal) int {
	_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) // Our core would overwrite the command's.
	raise(sig)
	return 128 + int(sig)
}
