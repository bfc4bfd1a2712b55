// Package canary finds an MPS server that is wedged while it says that it is active. The canary is a tiny real
// CUDA client, in a process of its own: it may hang, and mpsd itself must never load CUDA.
package canary

import (
	"context"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/size"
)

// Name is the canary's process name. It is mpsd's own program.
const Name = "mpsd-canary"

// Memory is the most that a canary's context takes of a GPU. It was 72 MiB with 12 SMs.
const Memory size.MiB = 192

const (
	envContext = "MPSHARE_CANARY_CONTEXT"
	// The canary times itself, in steps, so that a time for which it got no CPU is not held against the server.
	timeoutSteps = 100
	timeoutStep  = 100 * time.Millisecond
	// lostTimeout ends a canary that has not even kept its own time.
	lostTimeout = time.Minute
)

// Verdict is what a canary found. It is its exit status, so none is 1 or 2, as after a crash.
type Verdict int

// The verdicts.
const (
	Passed Verdict = 0
	// Unknown says nothing of the server, as when the GPU has no room for the canary.
	Unknown Verdict = 3
	// NotAdmitted means that cuInit hung. A daemon that serves one uid at a time does that too, for a client that must wait its turn.
	NotAdmitted Verdict = 4
	// Hung means that its context took too long, which a neighbour's long kernels may also cause.
	Hung Verdict = 5
	// Failed means an error that only a broken server gives.
	Failed Verdict = 6
)

// Probe is one run of the canary.
type Probe struct {
	GPU node.GPU
	UID uint32
	// WithContext has it make a context and copy to the GPU. Without, it only connects, and takes neither memory nor a client slot.
	WithContext bool
}

// Run runs a canary. start must make the command a client of the server.
func Run(ctx context.Context, p Probe, start func(*exec.Cmd) error) Verdict {
	ctx, cancel := context.WithTimeout(ctx, lostTimeout)
	defer cancel()
	ceiling := "10" // A context grows with its SMs, and needs two.
	if p.GPU.SMs < 20 {
		ceiling = "100"
	}
	cmd := exec.CommandContext(ctx, "/proc/self/exe")
	cmd.Args, cmd.Dir = []string{Name}, "/"
	cmd.Env = []string{
		"CUDA_VISIBLE_DEVICES=" + p.GPU.UUID, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=" + ceiling, "CUDA_CACHE_DISABLE=1",
		envContext + "=" + strconv.FormatBool(p.WithContext && p.GPU.SMs > 0),
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: p.UID, Gid: p.UID}}
	if start(cmd) != nil {
		return Unknown
	}
	_ = cmd.Wait() // Its status is read below.
	if v := Verdict(cmd.ProcessState.ExitCode()); v == Passed || v > Unknown && v <= Failed {
		return v
	}
	return Unknown
}

// Main is the canary's process.
func Main() int {
	if !loadCUDA() {
		return int(Unknown)
	}
	verdict := within(connect, NotAdmitted)
	if verdict == Passed && os.Getenv(envContext) == "true" {
		verdict = within(useContext, Hung)
		if verdict == Passed {
			within(releaseContext, Unknown) // The server has served it, however this goes.
		}
	}
	return int(verdict)
}

// The errors that are a server's fault. Others, such as a lack of memory or of a slot, can come from a sound one.
const (
	errLaunchFailed   = 719
	errRPCFailure     = 806
	errServerNotReady = 807
)

// within judges the CUDA error of a step, which is late if it hangs.
func within(step func() int, late Verdict) Verdict {
	result := make(chan int, 1)
	go func() { result <- step() }()
	tick := time.NewTicker(timeoutStep)
	defer tick.Stop()
	for range timeoutSteps {
		select {
		case <-tick.C:
		case code := <-result:
			switch code {
			case 0:
				return Passed
			case errLaunchFailed, errRPCFailure, errServerNotReady:
				return Failed
			}
			return Unknown
		}
	}
	return late
}
