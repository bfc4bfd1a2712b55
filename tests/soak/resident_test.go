//go:build node

package soak

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"mpshare.dev/mpshare/tests/harness"
)

// resident is a shell script that runs in a share of a chosen GPU, as a pod or under `mpshare run`.
type resident struct {
	// output is all that it has printed, mpsd's messages to it included.
	output  func() string
	running func() bool
	stop    func()
}

func (s *soak) pinnedPod(name string, gpu, memoryMiB int) harness.Pod {
	return harness.Pod{Name: name, Annotations: harness.Ask(fmt.Sprintf("memory=%dMi", memoryMiB), "uuid="+s.gpus[gpu].UUID)}
}

func (s *soak) pinnedCommand(ctx context.Context, name string, gpu, memoryMiB int, command ...string) *exec.Cmd {
	args := []string{"run", "--name", name, fmt.Sprintf("--memory=%dMi", memoryMiB), "--uuid", s.gpus[gpu].UUID, "--"}
	cmd := exec.CommandContext(ctx, "mpshare", append(args, command...)...)
	cmd.Env = append(os.Environ(), "PATH="+harness.Path("bin/simulator")+":"+os.Getenv("PATH"))
	return cmd
}

func (s *soak) runPod(pod harness.Pod) (sandbox *harness.Sandbox) {
	s.retry("a pod can't be started", func(context.Context) bool {
		var err error
		sandbox, err = s.n.TryRunPod(pod)
		return err == nil
	})
	require.NotNil(s.t, sandbox)
	return sandbox
}

func (s *soak) inContainer(instance *harness.Instance) resident {
	return resident{
		output: instance.Logs,
		running: func() bool {
			_, running := s.inspect(instance)
			return running
		},
		stop: func() {
			s.retry("a container can't be removed", func(ctx context.Context) bool {
				_, err := s.n.CRI.RemoveContainer(ctx, &cri.RemoveContainerRequest{ContainerId: instance.ID})
				return err == nil
			})
		},
	}
}

// asProcess may be refused. The resident is then soon not running.
func (s *soak) asProcess(name string, gpu, memoryMiB int, script string) resident {
	return s.startResident(s.pinnedCommand(s.t.Context(), name, gpu, memoryMiB, "sh", "-c", script))
}

func (s *soak) startResident(cmd *exec.Cmd) resident {
	log, err := os.Create(filepath.Join(s.t.TempDir(), "output"))
	require.NoError(s.t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, &syscall.SysProcAttr{Setpgid: true}
	require.NoError(s.t, cmd.Start())
	var ended atomic.Bool
	var waiting sync.WaitGroup
	waiting.Go(func() {
		_ = cmd.Wait() // Its output says why.
		ended.Store(true)
	})
	return resident{
		output: func() string {
			text, _ := os.ReadFile(log.Name())
			return string(text)
		},
		running: func() bool { return !ended.Load() },
		stop: func() {
			_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) // It may have ended.
			waiting.Wait()
		},
	}
}

// awaitStart reports whether the script got as far as its first line.
func (r resident) awaitStart() bool {
	for !strings.Contains(r.output(), "started\n") && r.running() {
		time.Sleep(retryDelay)
	}
	return strings.Contains(r.output(), "started\n")
}
