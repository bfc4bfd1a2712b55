//go:build node

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/tests/harness"
)

// The GPUs of testdata/node.yaml that the witnesses keep booked.
const (
	podWitnessGPU = iota + 3
	processWitnessGPU
	probeGPU
)

const (
	// memoryWithin is how long a share may wait for memory that it has booked.
	memoryWithin = 3 * time.Second
	// reportDelay is how long after a client has lost its server its witness may say so.
	reportDelay = 2 * time.Second

	steadyPod = "steady-pod"
)

// witnessScript takes all of its share's memory over and over. For each try it prints the times of its
// start and its end, its exit status and its output. The verbs are the size in MiB, and how long to hold it.
const witnessScript = `
echo started
while :; do
	read start rest </proc/uptime
	output=$(gpu-client --alloc %dMi --hold %s 2>&1)
	status=$?
	read end rest </proc/uptime
	echo try $start $end $status $output
	if [ $status = 0 ]; then sleep 0.7; else sleep 0.1; fi
done`

// witness is a share that keeps to its booking, and so must come to no harm.
type witness struct {
	resident
	name string
	gpu  int
	// holds means that it keeps one process for as long as it can.
	holds bool

	judged int // bytes of its output
	// deniedFrom and deniedTo span the tries that have failed since one last got its memory.
	deniedFrom, deniedTo time.Duration
	heldUp               bool // by an overrunner
	lastTry              time.Duration
}

// startWitnesses books two GPUs in full, each for a witness and an overrunner, and all of a third but room for the probes.
func (s *soak) startWitnesses() {
	ctx, cancel := context.WithCancel(s.t.Context())
	var watching sync.WaitGroup
	s.stopWitnesses = func() {
		cancel()
		watching.Wait()
	}
	usable := int(s.gpus[probeGPU].Usable)
	for _, w := range []*witness{
		s.podWitness(&witness{name: "pod", gpu: podWitnessGPU}, usable-overrunnerMiB),
		s.processWitness(&witness{name: "process", gpu: processWitnessGPU}, usable-overrunnerMiB),
		s.podWitness(&witness{name: steadyPod, gpu: probeGPU, holds: true}, usable-probeRoomMiB-4096),
		s.processWitness(&witness{name: "steady-process", gpu: probeGPU, holds: true}, 4096),
	} {
		watching.Go(func() { s.watch(ctx, w) })
	}
	if !s.onRelease {
		inPod, asProcess := s.fork(), s.fork()
		watching.Go(func() { s.overrunInPod(ctx, processWitnessGPU, inPod) })
		watching.Go(func() { s.overrunAsProcess(ctx, podWitnessGPU, asProcess) })
	}
}

func (s *soak) fork() *rand.Rand { return rand.New(rand.NewPCG(s.random.Uint64(), 0)) }

func (s *soak) script(w *witness, memoryMiB int) string {
	if w.holds {
		return fmt.Sprintf(witnessScript, memoryMiB-s.contextMiB, "inf")
	}
	return fmt.Sprintf(witnessScript, memoryMiB-s.contextMiB, "700ms")
}

// measureContext finds what a CUDA context takes of a witness's share. It allocates all the rest.
func (s *soak) measureContext() {
	const memoryMiB = 4096
	output, err := s.pinnedCommand(s.t.Context(), "context", probeGPU, memoryMiB, "gpu-client", "--fill").Output()
	require.NoError(s.t, err)
	var allocated int
	_, err = fmt.Sscanf(string(output), "allocated=%dMi", &allocated)
	require.NoError(s.t, err, "%s", output)
	s.contextMiB = memoryMiB - allocated
}

func (s *soak) podWitness(w *witness, memoryMiB int) *witness {
	spec := s.pinnedPod(w.name, w.gpu, memoryMiB)
	if w.name == steadyPod {
		spec.Annotations[placeholderKey] = "true"
	}
	pod := s.runPod(spec)
	w.resident = s.inContainer(pod.RunEventually(harness.Container{Command: []string{"sh", "-c", s.script(w, memoryMiB)}}))
	// The default config gives this sidecar no share, and one of the edits would.
	sidecar, app := s.inContainer(pod.RunEventually(harness.Container{Name: "istio-proxy"})), w.resident
	w.running = func() bool { return app.running() && sidecar.running() }
	w.stop = func() { s.removePod(pod) }
	return w
}

func (s *soak) processWitness(w *witness, memoryMiB int) *witness {
	s.retry(w.name+" is not admitted", func(context.Context) bool {
		w.resident = s.asProcess(w.name, w.gpu, memoryMiB, s.script(w, memoryMiB))
		return w.awaitStart()
	})
	return w
}

func (s *soak) watch(ctx context.Context, w *witness) {
	defer w.stop()
	w.lastTry = uptime()
	for last := false; !last && !s.t.Failed(); {
		last = !wait.Sleep(ctx, time.Second)
		if !w.running() {
			s.fail(uptime(), "witness %s was stopped:\n%s", w.name, w.output()[w.judged:])
			return
		}
		if w.holds {
			s.count(steadySeconds, 1)
		} else if uptime()-w.lastTry > harness.Patience/4 {
			s.fail(uptime(), "witness %s hangs", w.name)
		}
		for line := range strings.Lines(w.output()[w.judged:]) {
			if strings.HasSuffix(line, "\n") && !s.t.Failed() {
				w.judged += len(line)
				s.judge(w, line)
			}
		}
	}
}

func (s *soak) judge(w *witness, line string) {
	var startSeconds, endSeconds float64
	var status int
	if strings.Contains(line, "mpshare: overrun: ") {
		s.fail(uptime(), "witness %s was taken for an overrunner: %s", w.name, line)
	}
	if _, err := fmt.Sscanf(line, "try %f %f %d", &startSeconds, &endSeconds, &status); err != nil {
		return
	}
	start, end := time.Duration(startSeconds*float64(time.Second)), time.Duration(endSeconds*float64(time.Second))
	w.lastTry = end
	const firstSignalStatus = 128
	allocated := strings.Contains(line, "allocated=")
	switch {
	case status == 0:
		s.count(processesKept, 1)
	case !allocated && status < firstSignalStatus:
		s.judgeDenial(w, start, end, line)
	case len(s.outages.between(end-reportDelay, end+uptimeStep, mpsKilled)) > 0:
		s.count(lossesExcused, 1)
	default:
		s.fail(end, "witness %s lost a process: %s", w.name, line)
	}
	if allocated {
		s.countWait(w)
	}
}

// judgeDenial times a wait from the end of the first try that failed to the start of the last, so that a slow start doesn't count.
func (s *soak) judgeDenial(w *witness, start, end time.Duration, line string) {
	if w.deniedFrom == 0 {
		w.deniedFrom = end
	}
	w.deniedTo = start
	// Without MPS no client starts, and mpsd can't end one safely.
	excuses := []effect{mpsKilled, mpsFrozen, mpsRemoved}
	w.heldUp = w.heldUp || strings.Contains(line, "OUT_OF_MEMORY")
	if w.heldUp {
		excuses = append(excuses, mpsdDown, nvmlBroken(w.gpu))
	}
	waited := s.outages.longestWithout(w.deniedFrom, w.deniedTo, excuses...)
	if waited > memoryWithin && !s.onRelease {
		s.fail(end, "witness %s has waited %s for its memory on GPU %d: %s", w.name, waited, w.gpu, line)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts[longestWaitMillis] = max(s.counts[longestWaitMillis], int(waited.Milliseconds()))
}

func (s *soak) countWait(w *witness) {
	switch {
	case w.deniedTo-w.deniedFrom > memoryWithin:
		s.count(waitsExcused, 1)
	case w.heldUp:
		s.count(gotMemoryFromOverrunner, 1)
		fallthrough
	default:
		s.count(gotMemory, 1)
	}
	w.deniedFrom, w.deniedTo, w.heldUp = 0, 0, false
}

func (s *soak) fail(at time.Duration, format string, args ...any) {
	assert.Fail(s.t, strings.TrimSpace(fmt.Sprintf(format, args...)), s.outages.history(at))
}
