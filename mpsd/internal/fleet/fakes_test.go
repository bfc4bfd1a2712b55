package fleet

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/mpsd/internal/cdispec"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// fakeNVML has the calls that package gpu makes. Any other panics.
type fakeNVML struct {
	nvml.Interface
	cards  []*fakeCard
	events fakeEvents
}

type fakeCard struct {
	nvml.Device
	uuid      string
	mode      nvml.ComputeMode
	lost      bool
	processes []nvml.ProcessInfo
}

type fakeEvents struct {
	nvml.EventSet
	queue []nvml.EventData
}

type noSymbols struct{}

func (noSymbols) LookupSymbol(string) error { return os.ErrNotExist }

func (*fakeNVML) Init() nvml.Return                              { return nvml.SUCCESS }
func (*fakeNVML) Extensions() nvml.ExtendedInterface             { return noSymbols{} }
func (*fakeNVML) SystemGetDriverVersion() (string, nvml.Return)  { return "580.1", nvml.SUCCESS }
func (n *fakeNVML) DeviceGetCount() (int, nvml.Return)           { return len(n.cards), nvml.SUCCESS }
func (n *fakeNVML) EventSetCreate() (nvml.EventSet, nvml.Return) { return &n.events, nvml.SUCCESS }

func (n *fakeNVML) DeviceGetHandleByIndex(i int) (nvml.Device, nvml.Return) {
	if n.cards[i].lost {
		return nil, nvml.ERROR_GPU_IS_LOST
	}
	return n.cards[i], nvml.SUCCESS
}

func (e *fakeEvents) Wait(uint32) (event nvml.EventData, ret nvml.Return) {
	if len(e.queue) == 0 {
		return event, nvml.ERROR_TIMEOUT
	}
	event, e.queue = e.queue[0], e.queue[1:]
	return event, nvml.SUCCESS
}

func (c *fakeCard) GetUUID() (string, nvml.Return)                  { return c.uuid, nvml.SUCCESS }
func (*fakeCard) GetName() (string, nvml.Return)                    { return "NVIDIA L4", nvml.SUCCESS }
func (*fakeCard) GetMinorNumber() (int, nvml.Return)                { return 0, nvml.SUCCESS }
func (*fakeCard) GetCudaComputeCapability() (int, int, nvml.Return) { return 8, 9, nvml.SUCCESS }
func (*fakeCard) GetMigMode() (int, int, nvml.Return)               { return 0, 0, nvml.ERROR_NOT_SUPPORTED }
func (*fakeCard) GetNumGpuCores() (int, nvml.Return)                { return 7424, nvml.SUCCESS }
func (*fakeCard) GetMemoryInfo() (nvml.Memory, nvml.Return) {
	return nvml.Memory{Total: 22 << 30}, nvml.SUCCESS
}
func (*fakeCard) RegisterEvents(uint64, nvml.EventSet) nvml.Return  { return nvml.SUCCESS }
func (c *fakeCard) GetComputeMode() (nvml.ComputeMode, nvml.Return) { return c.mode, nvml.SUCCESS }

func (c *fakeCard) SetComputeMode(mode nvml.ComputeMode) nvml.Return {
	c.mode = mode
	return nvml.SUCCESS
}

func (c *fakeCard) GetComputeRunningProcesses() ([]nvml.ProcessInfo, nvml.Return) {
	return c.processes, nvml.SUCCESS
}
func (*fakeCard) GetMPSComputeRunningProcesses() ([]nvml.ProcessInfo, nvml.Return) {
	return nil, nvml.SUCCESS
}
func (*fakeCard) GetGraphicsRunningProcesses() ([]nvml.ProcessInfo, nvml.Return) {
	return nil, nvml.SUCCESS
}

type fakeSpecs struct{}

func (fakeSpecs) RemoveOwn() error { return nil }

func (fakeSpecs) Names(_ *gpu.Library, gpus []node.GPU) map[string]cdispec.Name {
	names := map[string]cdispec.Name{}
	for _, g := range gpus {
		names[g.UUID] = cdispec.Name{Device: "nvidia.com/gpu=" + g.UUID}
	}
	return names
}

// fakeBookings has the GPUs with a share. onInUse runs after each answer of InUse.
type fakeBookings struct {
	gpus    []string
	onInUse func()
}

func (b *fakeBookings) Booked(uuid string) bool { return slices.Contains(b.gpus, uuid) }
func (*fakeBookings) Oldest() (time.Time, bool) { return time.Time{}, true }

func (*fakeBookings) Servers() ([]Server, bool)            { return nil, true }
func (*fakeBookings) UnlessBooked(_ string, remove func()) { remove() }

func (b *fakeBookings) InUse(uuids []string) bool {
	if b.onInUse != nil {
		defer b.onInUse()
	}
	return slices.ContainsFunc(uuids, b.Booked)
}

// fakeMonitor has the GPUs that have never been measured, and why.
type fakeMonitor map[string]error

func (fakeMonitor) ServerOf(string, int) string { return "" }

func (m fakeMonitor) Measured(uuid string) (time.Time, error) {
	if err, failing := m[uuid]; failing {
		return time.Time{}, err
	}
	return time.Now(), nil
}

// rig is a fleet with the cards GPU-a and GPU-b. Its driver has no MPS programs, so its pools start no process.
type rig struct {
	*Fleet
	t        *testing.T
	nvml     *fakeNVML
	bookings *fakeBookings
	monitor  fakeMonitor
}

func newRig(t *testing.T) rig {
	cfg := config.Default()
	cfg.DriverRoot, cfg.GPUs.All = t.TempDir(), true
	r := rig{t: t, nvml: &fakeNVML{cards: []*fakeCard{{uuid: "GPU-a"}, {uuid: "GPU-b"}}},
		bookings: &fakeBookings{}, monitor: fakeMonitor{}}
	installNVML(t, cfg.DriverRoot, "580.1")
	state := t.TempDir()
	log, _ := test.NewNullLogger()
	var err error
	r.Fleet, err = New(t.Context(), Options{Config: cfg, StateDir: state, Ledger: ledger.In(state, "boot"), CDI: fakeSpecs{}, Log: log})
	require.NoError(t, err)
	r.load = func(install driver.Install) (*gpu.Library, error) { return gpu.New(install, r.nvml) }
	return r
}

// installNVML puts a new file in place of any that is there.
func installNVML(t *testing.T, root, version string) {
	dir := filepath.Join(root, "lib")
	next := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(next, "libnvidia-ml.so."+version), nil, 0o644))
	require.NoError(t, os.Symlink("libnvidia-ml.so."+version, filepath.Join(next, driver.NVML)))
	require.NoError(t, os.RemoveAll(dir))
	require.NoError(t, os.Rename(next, dir))
}

func (r rig) reconcile() error { return r.Fleet.reconcile(r.t.Context(), r.bookings, r.monitor) }

// mustReconcile returns the view that results.
func (r rig) mustReconcile() *View {
	require.NoError(r.t, r.reconcile())
	return r.View()
}
