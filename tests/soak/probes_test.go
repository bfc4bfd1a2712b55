//go:build node

package soak

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/tests/harness"
)

const (
	// readyFor is how long a node may go on saying that it is ready after a fault.
	readyFor = 10 * time.Second
	// probeRoomMiB is less than any tenant asks for. It holds a probe while the two before it are still being released.
	probeMiB, probeRoomMiB = 512, 3 * 512
	probesPerCalm          = 4
)

// saysReady reports what a person or kubelet would conclude about a share on the probes' GPU.
func (s *soak) saysReady(ctx context.Context) bool {
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://127.0.0.1:9402/readyz", nil)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return false
	}
	_ = response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return false
	}
	status, err := s.n.API.Status(ctx)
	if err != nil { // kubelet sees only /readyz.
		return true
	}
	return status.Ready && status.Plugin.Connected && len(status.GPUs) > probeGPU && status.GPUs[probeGPU].Ready
}

// trackReadiness keeps in since the time from which the node has said that it is ready, or ongoing while it doesn't.
func (s *soak) trackReadiness(ctx context.Context, since *atomic.Int64) {
	for wait.Sleep(ctx, 250*time.Millisecond) {
		asked := uptime()
		if !s.saysReady(ctx) {
			since.Store(int64(ongoing))
			continue
		}
		since.CompareAndSwap(int64(ongoing), int64(uptime()))
		// A probe would only wait at its gate until this fault was lifted, and then pass.
		for _, outage := range s.outages.between(uptime(), ongoing, nvmlBroken(probeGPU)) {
			if asked-outage.from > readyFor && !s.t.Failed() {
				s.fail(asked, "the node says that it is ready, %s into %s", asked-outage.from, outage.fault)
			}
		}
	}
}

// probe starts shares that fit, as pods and as processes in turn, whenever the node has said for long enough that it is ready.
func (s *soak) probe(ctx context.Context, readySince *atomic.Int64) {
	for asPod := false; wait.Sleep(ctx, 250*time.Millisecond) && !s.t.Failed(); {
		start := uptime()
		if start-time.Duration(readySince.Load()) < readyFor {
			continue
		}
		excuses := []effect{mpsdDown, mpsKilled, mpsFrozen, stateBroken, nvmlBroken(probeGPU)}
		try := s.probeAsProcess
		if asPod {
			try, excuses = s.probeAsPod, append(excuses, pluginDown)
		}
		asPod = !asPod
		output := try()
		switch {
		case strings.Contains(output, "mps=true"):
			s.count(probesPassed, 1)
		case s.hasFreshOutage(start, uptime(), excuses):
			s.count(probesExcused, 1)
		default:
			s.fail(start, "the node had said for %s that it was ready, and didn't start a share: %s", readyFor, output)
		}
	}
}

// hasFreshOutage reports whether a probe met a fault that the node had not yet had readyFor to notice.
// A fault that has just been lifted counts, as the node learns of that only at its next check.
func (s *soak) hasFreshOutage(start, end time.Duration, effects []effect) bool {
	for _, outage := range s.outages.between(start-reportDelay, end, effects...) {
		if outage.from > start-readyFor {
			return true
		}
	}
	return false
}

func (s *soak) probeAsProcess() string {
	ctx, cancel := context.WithTimeout(s.t.Context(), harness.Patience)
	defer cancel()
	output, err := s.pinnedCommand(ctx, "probe", probeGPU, probeMiB, "gpu-client", "--alloc", "128Mi").CombinedOutput()
	return fmt.Sprintf("%s(%v)", output, err)
}

func (s *soak) probeAsPod() string {
	pod, err := s.n.TryRunPod(s.pinnedPod("", probeGPU, probeMiB))
	if err != nil {
		return err.Error()
	}
	defer s.removePod(pod)
	instance, err := pod.TryRun(harness.Container{Command: []string{"gpu-client", "--alloc", "128Mi"}})
	if err != nil {
		return err.Error()
	}
	s.retry("a probe doesn't end", func(context.Context) bool { return !s.inContainer(instance).running() })
	return instance.Logs()
}
