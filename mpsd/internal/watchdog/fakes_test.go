package watchdog

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/mps"
	"mpshare.dev/mpshare/mpsd/internal/shares"
)

// fakeNode has GPU-0 and GPU-1, of 10000 MiB each, in one pool. Its processes are real. Tests set it up before they measure.
type fakeNode struct {
	fleet.Pool
	t        *testing.T
	watchdog *Watchdog
	view     fleet.View
	state    mps.State
	holders  []ledger.Holder
	listed   map[string][]gpu.Process
	// unlisted are clients that only MPS knows of.
	unlisted []int
	// erred is the GPU that has reported an Xid.
	erred string
	// onTerminate is called for terminate_client, and onList for each list of a GPU's processes.
	onTerminate func(ctx context.Context, pid int)
	onList      func(uuid string) error
	busy        int
	names       map[string]proc.ID
	keepsMemory atomic.Bool
	guardian    fakeGuardian
	// terminateErr is what terminate_client returns, and idle has the GPUs that run no kernel whatever busy says.
	terminateErr    error
	idle            []string
	wedged, stalled atomic.Bool

	mu         sync.Mutex
	terminated []int
	outsiders  []shares.Outsider
	retried    bool
}

func newFakeNode(t *testing.T, mode config.Enforcement) *fakeNode {
	t.Helper()
	n := &fakeNode{
		t: t, listed: map[string][]gpu.Process{}, names: map[string]proc.ID{}, busy: 99,
		onTerminate: func(context.Context, int) {}, onList: func(string) error { return nil },
		state: mps.State{Server: proc.ID{PID: 1}},
	}
	for i := range 2 {
		g := fleet.GPU{MPS: fakePool{n}, Exclusive: true}
		g.UUID, g.Index, g.Memory, g.Usable = fmt.Sprint("GPU-", i), i, 10128, 10000
		n.view.GPUs = append(n.view.GPUs, g)
	}
	log, _ := test.NewNullLogger()
	n.watchdog = New(Options{Enforcement: mode, Hardware: n, Bookings: n, Guardian: &n.guardian, Log: log, OnKill: func(api.Cause) {}})
	n.watchdog.driverOf = func(*fleet.View) Driver { return n }
	return n
}

func (n *fakeNode) View() *fleet.View                        { return &n.view }
func (n *fakeNode) ErredSince(g fleet.GPU, _ time.Time) bool { return g.UUID == n.erred }
func (*fakeNode) Recheck()                                   {}
func (n *fakeNode) Holders() []ledger.Holder                 { return n.holders }
func (*fakeNode) MarkEvicted(string, proc.ID, api.Cause)     {}

func (n *fakeNode) Busy(uuid string) (int, error) {
	if slices.Contains(n.idle, uuid) {
		return 0, nil
	}
	return n.busy, nil
}

func (n *fakeNode) Clients(uuid string) (pids []int, err error) {
	processes, err := n.Processes(uuid)
	for _, p := range processes {
		if p.Client {
			pids = append(pids, p.PID)
		}
	}
	return pids, err
}

// fakeGuardian holds every dead client that it has been told of.
type fakeGuardian struct {
	off     bool
	clients sync.Map
}

func (g *fakeGuardian) Guard(uuid string, clients []proc.ID) { g.clients.Store(uuid, clients) }
func (g *fakeGuardian) Holds(id proc.ID) bool                { return !g.off && g.has(id) && !id.Alive() }
func (g *fakeGuardian) Active() bool                         { return !g.off }

func (g *fakeGuardian) has(id proc.ID) bool {
	for _, clients := range g.clients.Range {
		if slices.Contains(clients.([]proc.ID), id) {
			return true
		}
	}
	return false
}

// Processes leaves out those that have exited, unless the driver keeps their memory.
func (n *fakeNode) Processes(uuid string) ([]gpu.Process, error) {
	if err := n.onList(uuid); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(slices.Clone(n.listed[uuid]), func(p gpu.Process) bool {
		_, err := proc.Find(p.PID)
		return err != nil && !n.keepsMemory.Load()
	}), nil
}

func (n *fakeNode) SetOutsiders(outsiders []shares.Outsider) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.outsiders = outsiders
}

type fakePool struct{ *fakeNode }

func (p fakePool) State() mps.State                       { return p.state }
func (p fakePool) Clients(context.Context) ([]int, error) { return p.unlisted, nil }
func (fakePool) Name() string                             { return "fake" }
func (fakePool) StartClient(*exec.Cmd) error              { return nil }
func (p fakePool) MarkWedged(proc.ID)                     { p.wedged.Store(true) }
func (p fakePool) MarkStalled(_ string, id proc.ID)       { p.stalled.Store(id.PID != 0) }
func (p fakePool) Retry()                                 { p.retried = true }

func (p fakePool) Terminate(ctx context.Context, pid int) error {
	p.mu.Lock()
	p.terminated = append(p.terminated, pid)
	p.mu.Unlock()
	p.onTerminate(ctx, pid)
	return p.terminateErr
}

// faultingPool has had a fault, and recovered, once faulted is set.
type faultingPool struct {
	fakePool
	faulted bool
}

func (p *faultingPool) State() mps.State {
	state := p.state
	if p.faulted {
		state.Faults++
	}
	return state
}

// book gives a holder a share of this size on each of these GPUs.
func (n *fakeNode) book(holder string, memory size.MiB, uuids ...string) {
	var share booking.Share
	for _, uuid := range uuids {
		share.Slices = append(share.Slices, booking.Slice{UUID: uuid, Memory: memory})
	}
	n.holders = append(n.holders, ledger.Holder{Holder: api.Holder{Kind: api.KindProcess, ID: holder}, Shares: []booking.Share{share}})
}

// run starts a process that NVML lists on these GPUs. With no such holder, it is an outsider.
func (n *fakeNode) run(name, holder string, use gpu.Process, uuids ...string) int {
	cmd := exec.CommandContext(n.t.Context(), "sleep", "600")
	require.NoError(n.t, cmd.Start())
	n.t.Cleanup(func() { _ = cmd.Wait() })
	info, err := proc.Find(cmd.Process.Pid)
	require.NoError(n.t, err)
	n.await(func() bool { return info.Start < proc.Now() }) // A measurement passes over a process of its own clock tick.
	n.names[name], use.PID = info.ID, info.PID
	for _, uuid := range uuids {
		n.listed[uuid] = append(n.listed[uuid], use)
	}
	if i := slices.IndexFunc(n.holders, func(h ledger.Holder) bool { return h.ID == holder }); i >= 0 {
		n.holders[i].Containers = append(n.holders[i].Containers, ledger.Container{Name: name, Process: info.ID})
	}
	return info.PID
}

func client(memory size.MiB) gpu.Process { return gpu.Process{Memory: memory, Client: true} }

func (n *fakeNode) await(condition func() bool) {
	n.t.Helper()
	require.Eventually(n.t, condition, time.Minute, time.Millisecond)
}

// enforce measures and enforces until a round kills nothing, and returns the names of the processes that are gone.
func (n *fakeNode) enforce() []string {
	for {
		before := n.gone()
		for _, g := range n.view.GPUs {
			n.watchdog.addWatcher(g.UUID)
			n.watchdog.watcherOf(g.UUID).round(n.t.Context(), &n.view, g)
			n.watchdog.background.Wait()
		}
		n.watchdog.forgetEnded()
		if slices.Equal(before, n.gone()) {
			return before
		}
	}
}

func (n *fakeNode) gone() (names []string) {
	for name, id := range n.names {
		if !id.Alive() {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// start runs the watchdog until the test ends.
func (n *fakeNode) start() {
	var running sync.WaitGroup
	running.Go(func() { n.watchdog.Run(n.t.Context()) })
	n.t.Cleanup(running.Wait)
}

// awaitRounds returns once a running watchdog has acted on all that is on these GPUs.
func (n *fakeNode) awaitRounds(uuids ...string) {
	for _, uuid := range slices.Repeat(uuids, 3) {
		_, _ = n.watchdog.measureNow(n.t.Context(), uuid)
	}
}
