package watchdog

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"sync"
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
	// onTerminate is called for terminate_client, and onMeasure in the middle of each measurement.
	onTerminate func(pid int)
	onMeasure   func()
	names       map[string]proc.ID

	mu         sync.Mutex
	terminated []int
	outsiders  []shares.Outsider
	retried    bool
}

func newFakeNode(t *testing.T, mode config.Enforcement) *fakeNode {
	t.Helper()
	n := &fakeNode{
		t: t, listed: map[string][]gpu.Process{}, names: map[string]proc.ID{}, onTerminate: func(int) {}, onMeasure: func() {},
		state: mps.State{Server: proc.ID{PID: 1}},
	}
	for i := range 2 {
		g := fleet.GPU{MPS: fakePool{n}, Exclusive: true}
		g.UUID, g.Index, g.Usable = fmt.Sprint("GPU-", i), i, 10000
		n.view.GPUs = append(n.view.GPUs, g)
	}
	log, _ := test.NewNullLogger()
	n.watchdog = New(Options{Enforcement: mode, Hardware: n, Bookings: n, Log: log, OnKill: func(api.Cause) {}})
	n.watchdog.driverOf = func(*fleet.View) Driver { return n }
	return n
}

func (n *fakeNode) View() *fleet.View                        { return &n.view }
func (n *fakeNode) ErredSince(g fleet.GPU, _ time.Time) bool { return g.UUID == n.erred }
func (*fakeNode) Recheck()                                   {}
func (*fakeNode) Busy(string) (int, error)                   { return 0, nil }

func (n *fakeNode) Processes(uuid string) ([]gpu.Process, error) { return n.listed[uuid], nil }

func (n *fakeNode) Holders() []ledger.Holder {
	n.onMeasure()
	return n.holders
}

func (n *fakeNode) SetOutsiders(outsiders []shares.Outsider) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.outsiders = outsiders
}

type fakePool struct{ *fakeNode }

func (p fakePool) State() mps.State                       { return p.state }
func (p fakePool) Clients(context.Context) ([]int, error) { return p.unlisted, nil }
func (p fakePool) Retry()                                 { p.retried = true }

func (p fakePool) Terminate(_ context.Context, pid int) error {
	p.mu.Lock()
	p.terminated = append(p.terminated, pid)
	p.mu.Unlock()
	p.onTerminate(pid)
	return nil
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
		m := n.watchdog.measure(&n.view)
		n.watchdog.publish(m)
		for _, g := range n.view.GPUs {
			e := &enforcer{Watchdog: n.watchdog}
			e.start(n.t.Context(), g, m)
			n.await(func() bool { return !e.busy.Load() })
		}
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
