//go:build node

package soak

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/wait"
	"mpshare.dev/mpshare/tests/harness"
	"mpshare.dev/mpshare/tests/simulator"
)

const (
	dyingAtOnce = 8
	// The pause lets the test see the client's first CUDA call.
	busyClient = "sleep 0.3; exec gpu-client --busy --alloc 256Mi --hold inf"
	// queuedWork is a little longer than a busy client's queue.
	queuedWork = 1200 * time.Millisecond
	// unguardedTarget is printed beside the figure, and not asserted.
	unguardedTarget = 250 * time.Millisecond
)

var ofClient = regexp.MustCompile(`nvidia|socket|pidfd`)

// death is one way in which a client ends. Its script is the container's, and with none it runs under `mpshare run`.
type death struct {
	name, script string
	cause        func(d *deathSoak, app *harness.Instance, client int) error
	status       int
}

var deaths = []death{
	{"its pod is deleted", busyClient, stopWithin(30), 143},
	{"its grace period runs out", busyClient + " --ignore-term", stopWithin(1), 137},
	{"its container is killed", busyClient, stopWithin(0), 137},
	{"the OOM killer", "(" + busyClient + "); exit $?", (*deathSoak).exhaustMemory, 137},
	{"a crash", "(" + busyClient + "); exit $?", signalWith(syscall.SIGSEGV), 139},
	{"Ctrl-C", "", func(_ *deathSoak, _ *harness.Instance, client int) error {
		group, err := syscall.Getpgid(client)
		if err != nil {
			return err
		}
		return syscall.Kill(-group, syscall.SIGINT)
	}, 130},
}

func stopWithin(seconds int64) func(*deathSoak, *harness.Instance, int) error {
	return func(d *deathSoak, app *harness.Instance, _ int) error {
		_, err := d.n.CRI.StopContainer(d.n.Context(), &cri.StopContainerRequest{ContainerId: app.ID, Timeout: seconds})
		return err
	}
}

func signalWith(signal syscall.Signal) func(*deathSoak, *harness.Instance, int) error {
	return func(_ *deathSoak, _ *harness.Instance, client int) error { return syscall.Kill(client, signal) }
}

// exhaustMemory has the kernel's own OOM killer pick the client.
func (d *deathSoak) exhaustMemory(app *harness.Instance, client int) error {
	const limit = 24 << 20
	err := os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", client), []byte("1000"), 0)
	if err == nil {
		_, err = d.n.CRI.UpdateContainerResources(d.n.Context(), &cri.UpdateContainerResourcesRequest{
			ContainerId: app.ID, Linux: &cri.LinuxContainerResources{MemoryLimitInBytes: limit, MemorySwapLimitInBytes: limit},
		})
	}
	// A file in memory counts against the container, and against no process.
	fill := []string{"cp", "/dev/zero", "/dev/filler"}
	_, _ = d.n.CRI.ExecSync(d.n.Context(), &cri.ExecSyncRequest{ContainerId: app.ID, Cmd: fill}) // It is killed too.
	return err
}

// deathSoak is the state of TestBusyClientsDie.
type deathSoak struct {
	*soak
	guardian atomic.Int64
	// restarts is odd while mpsd or the guardian is being replaced.
	restarts atomic.Int64
	// dying is held for reading while a client's work depends on the guardian. Nothing protects it if the guardian is killed then.
	dying     sync.RWMutex
	unguarded []time.Duration
}

func TestBusyClientsDie(t *testing.T) {
	total, err := strconv.Atoi(cmp.Or(os.Getenv("SOAK_DEATHS"), "48"))
	require.NoError(t, err, "SOAK_DEATHS")
	harness.Run(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		d := &deathSoak{soak: &soak{t: t, n: n, gpus: n.Status().GPUs, counts: map[string]int{}}}
		var neighbours []*harness.Instance
		for gpu := range d.gpus {
			neighbour := n.RunPod(d.pinnedPod("", gpu, 1024)).Run(harness.Container{Command: []string{"gpu-client", "--endless", "--hold", "inf"}})
			n.AwaitGuarded(neighbour.PID())
			neighbours = append(neighbours, neighbour)
		}
		d.run(0, total*3/4, true)
		before := d.awaitIdle(len(neighbours))
		d.run(total*3/4, total, false)
		after := d.awaitIdle(len(neighbours))
		require.Equal(t, before.PID, after.PID)
		assert.LessOrEqual(t, after.HeapKiB, before.HeapKiB+heapSwingKiB, "the guardian's memory")

		for _, neighbour := range neighbours {
			assert.True(t, neighbour.Running(), neighbour.Logs())
		}
		assert.Zero(t, d.driverState().ServerFaults)
		assert.Positive(t, d.counts["restarts"])
		d.logFigures(before, after)
	})
}

func (d *deathSoak) driverState() (state simulator.Status) {
	require.NoError(d.t, json.Unmarshal([]byte(d.n.Must("gpusim", "status")), &state))
	return state
}

func (d *deathSoak) run(from, to int, withRestarts bool) {
	d.guardian.Store(int64(d.n.Status().Guardian.PID))
	ctx, done := context.WithCancel(d.t.Context())
	var next atomic.Int64
	next.Store(int64(from))
	var tenants sync.WaitGroup
	for range dyingAtOnce {
		tenants.Go(func() {
			for i := int(next.Add(1) - 1); i < to && !d.t.Failed(); i = int(next.Add(1) - 1) {
				d.liveAndDie(deaths[i%len(deaths)], i/len(deaths)%len(d.gpus))
			}
		})
	}
	go func() {
		tenants.Wait()
		done()
	}()
	random := rand.New(rand.NewPCG(1, 0))
	for turn := 0; wait.Sleep(ctx, between(random, time.Second, 5*time.Second)); turn++ {
		if withRestarts {
			d.restart(turn)
		}
	}
}

func (d *deathSoak) restart(turn int) {
	d.count("restarts", 1)
	old := int(d.guardian.Load())
	if turn%2 == 1 {
		d.dying.Lock()
		defer d.dying.Unlock()
	}
	d.restarts.Add(1)
	defer d.restarts.Add(1)
	switch turn % 4 {
	case 0:
		d.n.Kill(harness.MPSD)
	case 1:
		require.NoError(d.t, syscall.Kill(old, syscall.SIGKILL))
	case 2:
		d.n.Restart(harness.MPSD)
	case 3:
		require.NoError(d.t, syscall.Kill(old, syscall.SIGTERM))
	}
	d.n.Until("there is a new guardian", func() bool {
		status, err := d.n.API.Status(d.n.Context())
		if err == nil && status.Guardian.PID != 0 {
			d.guardian.Store(int64(status.Guardian.PID))
		}
		return int(d.guardian.Load()) != old
	})
}

func (d *deathSoak) liveAndDie(way death, gpu int) {
	var app *harness.Instance
	var cmd *exec.Cmd
	var first int
	var output func() string
	var running func() bool
	if way.script == "" {
		var process resident
		cmd, process = d.startProcess(gpu)
		first, output, running = cmd.Process.Pid, process.output, process.running
	} else {
		pod := d.runPod(d.pinnedPod("", gpu, 1024))
		defer d.removePod(pod)
		app = pod.RunEventually(harness.Container{Command: []string{"sh", "-c", way.script}})
		first, output = app.PID(), app.Logs
	}
	client := d.awaitGuarded(first)
	if !assert.True(d.t, client.Alive(), "a client ended before %s: %s", way.name, output()) {
		return
	}
	time.Sleep(time.Second - client.Age() + 300*time.Millisecond) // It has been a client for a second.

	d.dying.RLock()
	d.poll("a client is not guarded again", func() bool { return harness.IsGuarded(int(d.guardian.Load()), client.PID) })
	assert.NoError(d.t, way.cause(d, app, client.PID), way.name)
	client.Wait(d.n.Context())
	time.AfterFunc(queuedWork, d.dying.RUnlock)
	if cmd != nil {
		d.poll("the command doesn't end", func() bool { return !running() })
		assert.Equal(d.t, way.status, cmd.ProcessState.ExitCode(), way.name)
	} else {
		assert.Equal(d.t, way.status, app.Wait().Code, way.name)
	}
	d.count("death: "+way.name, 1)
}

func (d *deathSoak) poll(failure string, done func() bool) bool {
	return assert.Eventually(d.t, done, harness.Patience, 5*time.Millisecond, failure)
}

// startProcess returns once `mpshare run` has been admitted, which it isn't while mpsd is starting.
func (d *deathSoak) startProcess(gpu int) (cmd *exec.Cmd, process resident) {
	d.retry("a process is not admitted", func(context.Context) bool {
		cmd = d.pinnedCommand(d.t.Context(), "busy", gpu, 1024, "sh", "-c", "echo started; "+busyClient)
		process = d.startResident(cmd)
		return process.awaitStart()
	})
	return cmd, process
}

// awaitGuarded finds the client at or under a process, and times how long it goes unguarded.
func (d *deathSoak) awaitGuarded(first int) proc.ID {
	var client int
	root, _ := proc.Find(first) // Here and below: the caller reports one that has ended.
	d.poll("no client starts", func() bool {
		client = clientUnder(first)
		return client != 0 || !root.Alive()
	})
	info, _ := proc.Find(client)
	began, restarts := time.Now(), d.restarts.Load()
	d.poll("a client is never guarded", func() bool { return harness.IsGuarded(int(d.guardian.Load()), client) || !info.Alive() })
	took := time.Since(began)
	if restarts%2 == 0 && restarts == d.restarts.Load() {
		d.mu.Lock()
		d.unguarded = append(d.unguarded, took)
		d.mu.Unlock()
	} else {
		d.count("clients that started during a restart", 1)
	}
	return info.ID
}

func clientUnder(pid int) int {
	if proc.HasOpen(pid, "/dev/nvidia-uvm") { // It has from its first CUDA call.
		return pid
	}
	tasks, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid)) // Here and below: one that has ended has no children.
	for _, task := range tasks {
		children, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/children", pid, task.Name()))
		var child int
		if _, err := fmt.Sscan(string(children), &child); err == nil {
			return clientUnder(child)
		}
	}
	return 0
}

// awaitIdle checks that nothing is left of the dead, and measures the guardian.
func (d *deathSoak) awaitIdle(neighbours int) (guardian resources) {
	d.n.Eventually(func(c *assert.CollectT) {
		assert.Equal(c, map[string]int{"nvidia-cuda-mps": 2, "mpsd-guardian": 1, "gpu-client": neighbours}, remainingProcesses())
		for _, gpu := range d.driverState().GPUs {
			assert.Len(c, gpu.Processes, 2, "the server and a neighbour")
		}
		links, _ := proc.Handle{ID: proc.ID{PID: int(d.guardian.Load())}}.Descriptors()
		maps.DeleteFunc(links, func(_ int, link string) bool { return !ofClient.MatchString(link) })
		assert.Len(c, links, 4*neighbours, "the guardian has two pidfds and two copies for each client")
	})
	return resourcesOf(d.t, int(d.guardian.Load()))
}

func (d *deathSoak) logFigures(before, after resources) {
	d.t.Log(d.counts)
	d.t.Logf("the guardian went from %+v to %+v", before, after)
	slices.Sort(d.unguarded)
	at := func(q float64) time.Duration {
		return d.unguarded[int(q*float64(len(d.unguarded)-1))].Round(time.Millisecond)
	}
	d.t.Logf("%d new clients went unguarded for a median of %s, p99 %s, at most %s (target %s)",
		len(d.unguarded), at(.5), at(.99), at(1), unguardedTarget)
}
