package shares

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/tests/seeded"
)

func TestMain(m *testing.M) { seeded.Main(m, 100) }

type modelPod struct {
	api.Holder
	annotations map[string]string
	sandbox     api.Sandbox
	process     *exec.Cmd
	containers  []*modelContainer
	// granted means that a grant has reached it, so its shares must be held.
	granted bool
}

type modelContainer struct {
	api.Container
	memory  size.MiB
	share   string
	process *exec.Cmd
}

// world plays containerd and the plugin, with real processes, against an mpsd that can die.
type world struct {
	node     healthyNode
	dir      string
	store    *crashingStore
	registry *Registry
	stop     context.CancelFunc
	pods     []*modelPod
	// late are stop events that have yet to arrive, or will arrive again.
	late   []api.ReleaseRequest
	serial int
}

func spawn(t *rapid.T) *exec.Cmd {
	process := exec.Command("sleep", "600")
	require.NoError(t, process.Start())
	t.Cleanup(func() { kill(process) })
	return process
}

func kill(process *exec.Cmd) {
	if process != nil && process.ProcessState == nil {
		_ = process.Process.Kill()
		_ = process.Wait()
	}
}

func (w *world) id() string {
	w.serial++
	return fmt.Sprint(w.serial)
}

// restart starts another mpsd, and reconciles as the plugin does.
func (w *world) restart(t *rapid.T, loseLedger bool) {
	if w.stop != nil {
		w.store.dieAt(0, false)
		w.stop()
	}
	if loseLedger {
		require.NoError(t, os.RemoveAll(w.dir))
		if rapid.Bool().Draw(t, "the backups too") {
			require.NoError(t, os.RemoveAll(w.dir+"-backup"))
		}
	}
	var ctx context.Context
	ctx, w.stop = context.WithCancel(context.Background())
	w.store = &crashingStore{Ledger: ledger.In(w.dir, "boot"), writesLeft: 1 << 30}
	w.registry = open(ctx, t, w.node, w.store)
	for _, pod := range w.pods {
		req := api.RestoreRequest{Holder: pod.Holder, Sandbox: pod.sandbox, Annotations: pod.annotations}
		for _, c := range pod.containers {
			req.Containers = append(req.Containers, c.Container)
		}
		if len(req.Containers) > 0 {
			require.NoError(t, w.registry.Restore(req))
		}
		pod.granted = pod.granted && (len(req.Containers) > 0 || !loseLedger)
	}
	w.registry.Rebuilt()
}

// answered reports whether mpsd lived to answer the last call, and restarts it if not.
func (w *world) answered(t *rapid.T) bool {
	if !w.store.dead() {
		return true
	}
	w.restart(t, false)
	return false
}

func (w *world) pick(t *rapid.T) *modelPod {
	if len(w.pods) == 0 {
		t.Skip()
	}
	return w.pods[rapid.IntRange(0, len(w.pods)-1).Draw(t, "pod")]
}

func (w *world) runPod(t *rapid.T) {
	memory := rapid.SampledFrom([]string{"1Gi", "3Gi", "5Gi", "7Gi"})
	pod := &modelPod{
		Holder:      api.Holder{Kind: api.KindPod, ID: w.id(), Namespace: "default", Name: "pod-" + w.id()},
		annotations: map[string]string{"mpshare.dev/memory": memory.Draw(t, "memory")},
		process:     spawn(t),
	}
	if rapid.Bool().Draw(t, "b has a share of its own") {
		pod.annotations["mpshare.dev/b.memory"] = memory.Draw(t, "b's memory")
	}
	pod.sandbox = api.Sandbox{ID: w.id(), PID: pod.process.Process.Pid}
	w.pods = append(w.pods, pod)
}

func (w *world) create(t *rapid.T) {
	pod := w.pick(t)
	if pod.sandbox.PID == 0 {
		t.Skip()
	}
	name := rapid.SampledFrom([]string{"a", "b"}).Draw(t, "container")
	grant, err := w.registry.Book(api.BookRequest{Holder: pod.Holder, Sandbox: pod.sandbox, Annotations: pod.annotations, Container: name})
	if !w.answered(t) {
		return
	}
	if err != nil {
		require.Equal(t, refusal.NoCapacity, refusal.From(err).Reason, err)
		return
	}
	gate, _ := edits.ParseGate(grant.Edits.Hooks[0].Args)
	c := &modelContainer{Container: api.Container{ID: w.id(), Name: name, GPUs: gate.GPUs}}
	gpu, _ := w.node.view.Find(gate.GPUs[0])
	pipe := edits.Mount{Source: "/pipe", Destination: "/run/nvidia-mps/0", ReadOnly: true}
	c.Spec = edits.Container{Env: grant.Edits.Env, Minors: []int{gpu.Minor}, Mounts: []edits.Mount{pipe}}
	if _, own := pod.annotations["mpshare.dev/"+name+".memory"]; own {
		c.share = name + "."
	}
	_, err = fmt.Sscanf(pod.annotations["mpshare.dev/"+c.share+"memory"], "%dGi", &c.memory)
	require.NoError(t, err)
	c.memory *= 1024
	for _, earlier := range pod.containers {
		if earlier.share == c.share {
			require.Equal(t, earlier.GPUs, c.GPUs, "a share keeps its GPUs")
		}
	}
	pod.containers, pod.granted = append(pod.containers, c), true
}

func (w *world) start(t *rapid.T) {
	pod := w.pick(t)
	i := slices.IndexFunc(pod.containers, func(c *modelContainer) bool { return c.process == nil })
	if i < 0 || pod.sandbox.PID == 0 {
		t.Skip()
	}
	c := pod.containers[i]
	c.process = spawn(t)
	c.PID = c.process.Process.Pid
	for range rapid.IntRange(1, 2).Draw(t, "calls") {
		for done := false; !done; done = w.answered(t) { // The gate asks until it is answered.
			_, err := w.registry.Admit(context.Background(), api.AdmitRequest{Holder: pod.Key(), Container: c.Container})
			require.NoError(t, err)
		}
	}
}

func (c *modelContainer) exit() {
	kill(c.process)
	c.PID = 0
}

func (w *world) exitContainer(t *rapid.T) {
	pod := w.pick(t)
	if i := slices.IndexFunc(pod.containers, func(c *modelContainer) bool { return c.PID != 0 }); i >= 0 {
		pod.containers[i].exit()
	}
	if pod.sandbox.PID == 0 && !pod.running() {
		w.forget(pod)
	}
}

func (p *modelPod) running() bool {
	return slices.ContainsFunc(p.containers, func(c *modelContainer) bool { return c.PID != 0 })
}

func (w *world) forget(pod *modelPod) {
	w.pods = slices.DeleteFunc(w.pods, func(other *modelPod) bool { return other == pod })
	w.late = append(w.late, api.ReleaseRequest{Holder: pod.Holder, Sandbox: pod.sandbox})
}

// killSandbox leaves the pod's containers running.
func (w *world) killSandbox(t *rapid.T) {
	pod := w.pick(t)
	kill(pod.process)
	if pod.sandbox.PID = 0; !pod.running() {
		w.forget(pod)
	}
}

func (w *world) stopPod(t *rapid.T) {
	pod := w.pick(t)
	for _, c := range pod.containers {
		c.exit()
	}
	kill(pod.process)
	w.forget(pod)
	switch rapid.SampledFrom([]string{"event", "lost event", "new sandbox"}).Draw(t, "then") {
	case "event":
		w.registry.Release(w.late[len(w.late)-1])
	case "new sandbox":
		again := &modelPod{Holder: pod.Holder, annotations: pod.annotations, process: spawn(t)}
		again.sandbox = api.Sandbox{ID: w.id(), PID: again.process.Process.Pid}
		w.pods = append(w.pods, again)
	}
}

func (w *world) lateEvent(t *rapid.T) {
	if len(w.late) == 0 {
		t.Skip()
	}
	w.registry.Release(rapid.SampledFrom(w.late).Draw(t, "event"))
}

// check holds after every step: what has been granted is booked, and fits.
func (w *world) check(t *rapid.T) {
	w.answered(t)
	holders := w.registry.Holders()
	used := map[string]size.MiB{}
	for _, pod := range w.pods {
		counted := map[string]bool{}
		for _, c := range pod.containers {
			if !counted[c.share] {
				used[c.GPUs[0]] += c.memory
			}
			counted[c.share] = true
		}
		if pod.granted {
			held := slices.ContainsFunc(holders, func(h ledger.Holder) bool { return h.Holder == pod.Holder })
			require.True(t, held, "%s lost its shares", pod.Holder)
		}
	}
	for _, gpu := range w.registry.Placement(w.node.view) {
		require.LessOrEqual(t, used[gpu.UUID], gpu.Booked.Memory)
		require.LessOrEqual(t, gpu.Booked.Memory, gpu.Usable)
	}
}

// requireSettled checks that the ledger on disk comes to hold nobody who has ended, and everybody who runs.
func (w *world) requireSettled(t *rapid.T) {
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		w.registry.mu.Lock() // No write is under way.
		stored, err := w.store.Holders()
		w.registry.mu.Unlock()
		require.NoError(c, err)
		running := map[string]int{}
		for _, h := range stored {
			exists := slices.ContainsFunc(w.pods, func(pod *modelPod) bool { return pod.Holder == h.Holder })
			assert.True(c, exists, "%s has ended", h.Holder)
			for _, container := range h.Running() {
				running[container.ID] = container.Process.PID
			}
		}
		want := map[string]int{}
		for _, pod := range w.pods {
			for _, container := range pod.containers {
				if container.PID != 0 {
					want[container.ID] = container.PID
				}
			}
		}
		assert.Equal(c, want, running)
	}, time.Minute, time.Millisecond)
}

func TestLedgerEndsEqualToWhatRuns(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		w := &world{node: newHealthyNode(2, 8320), dir: dir + "/state"}
		w.restart(t, true)
		defer func() {
			w.store.dieAt(0, false)
			w.stop()
		}()
		t.Repeat(map[string]func(*rapid.T){
			"": w.check, "run a pod": w.runPod, "create": w.create, "create again": w.create, "start": w.start, "start again": w.start,
			"a container exits": w.exitContainer, "a sandbox dies": w.killSandbox, "stop a pod": w.stopPod, "a late event": w.lateEvent,
			"die at a write": func(t *rapid.T) {
				if w.answered(t) {
					w.store.dieAt(rapid.IntRange(1, 2).Draw(t, "write"), rapid.Bool().Draw(t, "it lands"))
				}
			},
			"restart": func(t *rapid.T) { w.restart(t, rapid.Bool().Draw(t, "the ledger is lost")) },
		})
		w.restart(t, false)
		w.requireSettled(t)
		for _, pod := range w.pods {
			for _, c := range pod.containers {
				c.exit()
			}
			kill(pod.process)
		}
		w.pods = nil
		w.requireSettled(t)
		for _, gpu := range w.registry.Placement(w.node.view) {
			require.Zero(t, gpu.Booked)
		}
	})
}
