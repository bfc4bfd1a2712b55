//go:build node

package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	oci "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
)

const (
	retryDelay = 50 * time.Millisecond
	// longestJobQueue makes about two lives in five a plain process's, which takes a tenth of a container's CPU time.
	longestJobQueue = 24
)

var refusalReason = regexp.MustCompile(`mpshare: ([a-z-]+): `)

// runWorkload runs one pod, or some plain processes, from start to end. Any step may fail, as the node's parts keep dying.
func (s *soak) runWorkload(random *rand.Rand) {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	asks := strings.Fields(pick(
		"", "memory=4Gi", "memory=9Gi compute=50", "fraction=1/3 gpus=2", "memory=50Gi", "memory=2Gi b.fraction=0.5", "plain"))
	if len(asks) == 1 && asks[0] == "plain" {
		s.runProcesses(1 + random.IntN(longestJobQueue))
		return
	}
	pod, err := s.n.TryRunPod(harness.Pod{Annotations: harness.Ask(asks...)})
	if err != nil {
		time.Sleep(retryDelay)
		return
	}
	held := map[string]func(){}
	for _, name := range []string{"a", "b", "a", "c", "b", "d"}[:2+random.IntN(5)] {
		container := harness.Container{Name: name, UID: int64(random.IntN(2) * 1000), Command: strings.Fields(pick(
			"gpu-client --alloc 1Gi --hold inf", "gpu-client --alloc 1Gi", "sleep inf", "sleep inf", "false", "/no/such/program"))}
		if random.IntN(10) == 0 { // Its variables then need a CDI spec.
			container.Image, container.Env = harness.PresetImage, []string{"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=1"}
		}
		instance, err := pod.TryRun(container)
		if reason := refusalReason.FindStringSubmatch(fmt.Sprint(err)); reason != nil {
			assert.NotEmpty(s.t, asks, "a pod that asks for nothing was refused: %v", err)
			s.count("refused: "+reason[1], 1)
			time.Sleep(4 * retryDelay)
			break
		}
		if instance != nil {
			s.count(livesLived, 1)
		}
		if err == nil && len(asks) > 0 {
			s.checkShare(instance, name == "b" && len(asks) == 2 && strings.HasPrefix(asks[1], "b."), held)
		}
	}
	for _, release := range held {
		release()
	}
	s.removePod(pod)
}

// runProcesses runs one after another, until one fails.
func (s *soak) runProcesses(count int) {
	for range count {
		if !s.runProcess() {
			time.Sleep(4 * retryDelay)
			return
		}
		s.count(livesLived, 1)
		s.count("lives that were plain processes", 1)
	}
}

func (s *soak) runProcess() (ran bool) {
	ctx, cancel := context.WithTimeout(s.t.Context(), harness.Patience)
	defer cancel()
	client := harness.Path("bin/simulator/gpu-client")
	output, _ := exec.CommandContext(ctx, "mpshare", "run", "--memory", "2Gi", "--", client).CombinedOutput()
	assert.NoError(s.t, ctx.Err(), "mpshare run hung: %s", output)
	return strings.Contains(string(output), "mps=true")
}

// checkShare checks that a container that asks has a grant that fits, or is stopped.
func (s *soak) checkShare(instance *harness.Instance, ownShare bool, held map[string]func()) {
	env, running := s.inspect(instance)
	if env["MPSHARE_GRANTED_GPUS"] == "" {
		s.count("started without a grant and stopped", 1)
		failure := fmt.Sprintf("container %s runs without its share; %s", instance.ID, s.outages.history(uptime()))
		if !s.retry(failure, func(context.Context) bool { _, running := s.inspect(instance); return !running }) {
			s.explainUngranted(instance)
		}
		return
	}
	s.count("granted", 1)
	share := fmt.Sprint(ownShare, env["MPSHARE_GRANTED_GPUS"])
	if held[share] != nil || !running {
		return
	}
	limits := regexp.MustCompile(`=(\d+)M`).FindAllStringSubmatch(env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"], -1)
	book := func(sign int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		for i, uuid := range strings.Split(env["MPSHARE_GRANTED_GPUS"], ",") {
			memory, _ := strconv.Atoi(limits[i][1])
			s.freeMiB[uuid] -= sign * memory
			assert.GreaterOrEqual(s.t, s.freeMiB[uuid], 0, "%s is overbooked", uuid)
		}
	}
	book(+1)
	held[share] = func() { book(-1) }
}

// explainUngranted shows what the plugin made of a container, and whether containerd has lost its sandbox or missed its exit.
func (s *soak) explainUngranted(instance *harness.Instance) {
	const script = `cat "$1"; grep -lF "$2" /proc/[0-9]*/cgroup; grep -hF -e "$2" -e "pod=$3" -e "Failed to load" /var/log/*.log`
	s.t.Log(s.n.Exec("sh", "-c", script, "sh", filepath.Join(stateDir, api.ReportsFile), instance.ID, instance.Pod.Name).Output())
}

func (s *soak) inspect(instance *harness.Instance) (env map[string]string, running bool) {
	env = map[string]string{}
	s.retry("containerd doesn't answer", func(ctx context.Context) bool {
		reply, err := s.n.CRI.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: instance.ID, Verbose: true})
		var info struct{ RuntimeSpec oci.Spec }
		if err != nil || json.Unmarshal([]byte(reply.Info["info"]), &info) != nil {
			return false
		}
		for _, variable := range info.RuntimeSpec.Process.Env {
			name, value, _ := strings.Cut(variable, "=")
			env[name] = value
		}
		running = reply.Status.State == cri.ContainerState_CONTAINER_RUNNING
		return true
	})
	return env, running
}

func (s *soak) removePod(pod *harness.Sandbox) { s.removePods(&cri.PodSandboxFilter{Id: pod.ID}) }

func (s *soak) removePods(filter *cri.PodSandboxFilter) {
	s.retry("a pod can't be removed", func(ctx context.Context) bool {
		reply, err := s.n.CRI.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: filter})
		for _, pod := range reply.GetItems() {
			err = errors.Join(err, s.n.TryRemovePod(ctx, pod.Id))
		}
		return err == nil
	})
}

// retry is the harness's Until, for goroutines other than the test's own.
func (s *soak) retry(failure string, done func(context.Context) bool) (passed bool) {
	ctx, cancel := context.WithTimeout(s.t.Context(), harness.Patience)
	defer cancel()
	for !done(ctx) {
		if !assert.NoError(s.t, ctx.Err(), failure) {
			return false
		}
		time.Sleep(retryDelay)
	}
	return true
}
