package hook

import (
	"encoding/json"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	oci "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/refusal"
)

var testID = strings.Repeat("ab", 32)

func testGrant() *edits.Grant {
	return &edits.Grant{Devices: []string{"nvidia.com/gpu=GPU-a"}, Edits: specs.ContainerEdits{
		Env:    []string{"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=4096M", "NVIDIA_VISIBLE_DEVICES=void"},
		Mounts: edits.Mounts(booking.Share{}, []edits.Pool{{PipeDir: "/pool/pipe", ShmDir: "/pool/shm"}}),
		Hooks:  []*specs.Hook{edits.Gate{Socket: "/sock", Holder: "key", GPUs: []string{"GPU-a"}}.Hook("/bin/mpshare-hook")},
	}}
}

// mpsd gives testGrant to whoever asks, once its refusals have run out.
type mpsd struct {
	mu       sync.Mutex
	refusals []*refusal.Error
	starting bool
	booked   []api.BookRequest
	released []string
}

func (m *mpsd) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var req api.BookRequest // A release has the same holder.
	_ = json.NewDecoder(r.Body).Decode(&req)
	reply := json.NewEncoder(w)
	switch {
	case r.URL.Path == api.RouteStatus:
		_ = reply.Encode(struct{ Starting bool }{m.starting})
	case r.URL.Path == api.RouteRelease:
		m.released = append(m.released, req.Holder.ID)
		_ = reply.Encode(struct{}{})
	case len(m.refusals) > 0:
		w.WriteHeader(http.StatusConflict)
		_ = reply.Encode(m.refusals[0])
		m.refusals = m.refusals[1:]
	default:
		m.booked = append(m.booked, req)
		_ = reply.Encode(api.BookReply{Grant: testGrant()})
	}
}

// newHost has one GPU. If m is nil, mpsd is down.
func newHost(t testing.TB, m *mpsd) host {
	dir, err := os.MkdirTemp("", "hook") // A test's own folder can be too long for a socket.
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	h := host{socket: filepath.Join(dir, "sock"), records: records(filepath.Join(dir, "records")), cdiDirs: []string{dir}}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "gpu.json"), []byte(`{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [
		{"name": "GPU-a", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0", "hostPath": "/dev/null"}]}}]}`), 0o644))
	if m != nil {
		listener, err := net.Listen("unix", h.socket)
		require.NoError(t, err)
		server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: m}}
		server.Start()
		t.Cleanup(server.Close)
	}
	return h
}

// through passes a file through the wrapper's part of a call, and returns what the runtime would find there.
func through(t *testing.T, h host, text string, verb string) (string, error) {
	dir := t.TempDir()
	path := filepath.Join(dir, specFile)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	err := h.intercept(parseCall([]string{verb, "--bundle", dir, "--process", path, testID}))
	after, readErr := os.ReadFile(path)
	require.NoError(t, readErr)
	return string(after), err
}

func specOf(t *testing.T, text string) oci.Spec {
	spec, err := decode[oci.Spec]([]byte(text), theSpec)
	require.NoError(t, err)
	return spec
}
