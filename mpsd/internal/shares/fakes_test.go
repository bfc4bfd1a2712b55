package shares

import (
	"context"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/require"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/mpsd/internal/fleet"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
	"mpshare.dev/mpshare/mpsd/internal/mps"
)

// soundNode is a node whose one pool is always ready.
type soundNode struct{ view *fleet.View }

func newSoundNode(gpus int, memory size.MiB) soundNode {
	var found node.Node
	for i := range gpus {
		found.GPUs = append(found.GPUs, node.GPU{UUID: fmt.Sprint("GPU-", i), Model: "L4", Memory: memory, SMs: 58, Capability: "8.9", Minor: i})
	}
	n := soundNode{&fleet.View{}}
	for _, laid := range placement.Layout(found, config.Default()) {
		n.view.GPUs = append(n.view.GPUs, fleet.GPU{GPU: laid, MPS: n, CDIName: "nvidia.com/gpu=" + laid.UUID})
	}
	return n
}

func (n soundNode) View() *fleet.View                  { return n.view }
func (soundNode) Recheck()                             {}
func (soundNode) Name() string                         { return "shared" }
func (soundNode) Mounts() edits.Pool                   { return edits.Pool{PipeDir: "/pipe"} }
func (soundNode) State() mps.State                     { return mps.State{MultiUser: true} }
func (soundNode) Await(context.Context) error          { return nil }
func (soundNode) Serve(context.Context, uint32) error  { return nil }
func (soundNode) Terminate(context.Context, int) error { return nil }
func (soundNode) RemoveShares(func(string) bool) error { return nil }

func (soundNode) Share(string, cdi.ContainerEdits) (string, bool, error) { return "", false, nil }

func open(ctx context.Context, t require.TestingT, n soundNode, store Store) *Registry {
	log := logrus.New()
	log.SetOutput(io.Discard)
	r, err := Open(ctx, Options{Config: config.Default(), Store: store, Hardware: n, Specs: n, Socket: "/socket", GateProgram: os.Args[0], Log: log})
	require.NoError(t, err)
	return r
}

// mortalStore is the ledger of an mpsd that dies at a chosen write: no later one reaches the disk.
type mortalStore struct {
	ledger.Ledger
	mu sync.Mutex
	// writesLeft counts down to its death. lastLands says whether it dies after that write or before.
	writesLeft int
	lastLands  bool
}

func (s *mortalStore) write(do func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.writesLeft--; s.writesLeft > 0 || s.writesLeft == 0 && s.lastLands {
		return do()
	}
	return nil
}

func (s *mortalStore) Save(h ledger.Holder) error {
	return s.write(func() error { return s.Ledger.Save(h) })
}
func (s *mortalStore) Remove(key string) error {
	return s.write(func() error { return s.Ledger.Remove(key) })
}

func (s *mortalStore) dead() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.writesLeft <= 0
}

func (s *mortalStore) dieAt(write int, lands bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.writesLeft, s.lastLands = write, lands
}
