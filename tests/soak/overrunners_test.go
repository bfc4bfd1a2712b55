//go:build node

package soak

import (
	"context"
	"math/rand/v2"
	"strings"
	"time"

	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/tests/harness"
)

// overrunnerMiB is less than any tenant asks for, so that the room is still there when an overrunner starts again.
const overrunnerMiB = 1024

// workerPool has room for one of its workers, and replaces at once any that is ended.
// Only a worker that fails by itself is paused, to save the CPU.
const workerPool = `
for worker in 1 2 3 4; do
	while :; do
		case $(gpu-client --busy --alloc 600Mi --hold 10m 2>&1) in allocated=*) ;; *) sleep 0.3 ;; esac
	done &
done
wait`

func (s *soak) overrunInPod(ctx context.Context, gpu int, random *rand.Rand) {
	pod := s.runPod(s.pinnedPod("", gpu, overrunnerMiB))
	defer s.removePod(pod)
	s.keepOverrunning(ctx, random, func() (resident, bool) {
		instance, _ := pod.TryRun(harness.Container{Command: []string{"sh", "-c", workerPool}})
		if instance == nil {
			return resident{}, false
		}
		return s.inContainer(instance), true
	})
}

func (s *soak) overrunAsProcess(ctx context.Context, gpu int, random *rand.Rand) {
	s.keepOverrunning(ctx, random, func() (resident, bool) { return s.asProcess("overrunner", gpu, overrunnerMiB, workerPool), true })
}

// keepOverrunning starts the worker pool again whenever it has been stopped, and sooner than kubelet would.
func (s *soak) keepOverrunning(ctx context.Context, random *rand.Rand, start func() (resident, bool)) {
	for ctx.Err() == nil {
		if pool, created := start(); created {
			for pool.running() && ctx.Err() == nil {
				wait.Sleep(ctx, 500*time.Millisecond)
			}
			if ctx.Err() == nil && strings.Contains(pool.output(), "mpshare: overrun: ") {
				s.count(overrunnersStopped, 1)
			}
			pool.stop()
		}
		wait.Sleep(ctx, between(random, 500*time.Millisecond, 3*time.Second))
	}
}
