package main

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/plugins/device"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// health draws devices: + is healthy.
func health(devices []*device.Device) string {
	var drawn strings.Builder
	for _, d := range devices {
		drawn.WriteString(map[bool]string{true: "+", false: "-"}[d.Healthy])
	}
	return drawn.String()
}

func TestOnlyWhatIsFreeIsOffered(t *testing.T) {
	tasks := map[string]bool{"GPU-a:1": true, "GPU-a:5": true}
	for _, tc := range []struct {
		name  string
		gpu   gpu
		inUse map[string]bool
		want  string
	}{
		{"a part of a GiB is no device", gpu{Ready: true}, nil, "++++++"},
		{"Nomad counts its own tasks", gpu{Ready: true, Booked: load{Memory: 2048, Shares: 1}}, tasks, "++++++"},
		{"a pod's share is taken off", gpu{Ready: true, Booked: load{Memory: 2048, Shares: 1}}, nil, "++++--"},
		{"it is taken off the devices that no task has", gpu{Ready: true, Booked: load{Memory: 4096, Shares: 2}}, tasks, "+++--+"},
		{"so is memory outside any share", gpu{Ready: true, Foreign: 1000}, nil, "+++++-"},
		{"48 shares fill a GPU", gpu{Ready: true, Booked: load{Memory: 0, Shares: 48}}, nil, "------"},
		{"one that is not ready offers nothing", gpu{}, tasks, "-+---+"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			tc.gpu.UUID, tc.gpu.Usable = "GPU-a", 6*gib+500
			offered := groups([]gpu{tc.gpu, {UUID: "GPU-unusable"}}, tc.inUse)
			require.Len(t, offered, 1)
			require.NoError(t, offered[0].Validate())
			assert.Equal(t, tc.want, health(offered[0].Devices))
		})
	}
}

func TestNoMoreIsOfferedThanTheDefaultComputeFits(t *testing.T) {
	const status = `{"config": {"computeOvercommit": 1, "defaults": {"compute": %q}},
		"gpus": [{"uuid": "GPU-a", "ready": true, "usableMiB": 4096, "booked": {"compute": %d}}]}`
	for _, tc := range []struct {
		compute string
		booked  int
		want    string
	}{
		{"", 100, "++++"}, {"25", 75, "++++"}, {"25%", 76, "----"},
		{"proportional", 0, "++++"}, {"proportional", 50, "++--"}, {"proportional", 51, "+---"}, {"proportional", 100, "----"},
	} {
		r := parseStatus(fmt.Appendf(nil, status, tc.compute, tc.booked))
		require.NoError(t, r.err)
		assert.Equal(t, tc.want, health(devices(r.gpus[0], nil)), tc)
	}
}

func TestReserve(t *testing.T) {
	reserved, err := new(plugin).Reserve([]string{"GPU-a:4", "GPU-a:0"})
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"MPSHARE_MEMORY": "2Gi", "MPSHARE_UUID": "GPU-a", envDevices: "4,0"}, reserved.Envs)

	_, err = new(plugin).Reserve([]string{"GPU-a:4", "GPU-b:0"})
	require.ErrorContains(t, err, "MPSHARE_GPUS")
	_, err = new(plugin).Reserve(nil)
	require.ErrorContains(t, err, "count")
}

func TestFingerprintFollowsMpsd(t *testing.T) {
	dir := t.TempDir()
	socket := filepath.Join(dir, "sock")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "task"), []byte("MPSHARE_GRANTED_GPUS=GPU-a\x00"+envDevices+"=2\x00"), 0o600))
	prints, err := (&plugin{node: newNode(socket, dir), log: hclog.NewNullLogger()}).Fingerprint(t.Context())
	require.NoError(t, err)
	assert.Equal(t, device.NewFingerprint(), <-prints, "before mpsd has started")

	listener, err := net.Listen("unix", socket)
	require.NoError(t, err)
	answer := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"gpus": [{"uuid": "GPU-a", "ready": true, "usableMiB": 3072, "booked": {"memoryMiB": 2048}}]}`)
	})
	mpsd := &httptest.Server{Listener: listener, Config: &http.Server{Handler: answer}}
	mpsd.Start()
	assert.Equal(t, "+-+", health((<-prints).Devices[0].Devices))

	mpsd.Close()
	gone := (<-prints).Devices[0].Devices
	assert.Equal(t, "--+", health(gone))
	assert.Contains(t, gone[0].HealthDesc, "mpshare doctor")
}

func TestFingerprintFollowsAStreamUntilItFallsSilent(t *testing.T) {
	dir := t.TempDir()
	listener, err := net.Listen("unix", filepath.Join(dir, "sock"))
	require.NoError(t, err)
	mpsd := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for _, booked := range []int{0, 1024} {
			fmt.Fprintf(w, `{"gpus": [{"uuid": "GPU-a", "ready": true, "usableMiB": 2048, "booked": {"memoryMiB": %d}}]}`, booked)
			fmt.Fprint(w, "\n\n")
		}
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})}
	go func() { _ = mpsd.Serve(listener) }()
	defer mpsd.Close()

	prints, err := (&plugin{node: newNode(listener.Addr().String(), dir), log: hclog.NewNullLogger()}).Fingerprint(t.Context())
	require.NoError(t, err)
	for _, want := range []string{"++", "+-", "--", "++"} {
		assert.Equal(t, want, health((<-prints).Devices[0].Devices))
	}
}

func TestEveryBuildHasAVersionThatNomadReads(t *testing.T) {
	for version, want := range map[string]string{
		"v1.2.3": "v1.2.3", "v1.2.3-4-gabc-dirty": "v1.2.3", "b179f40": "v0.0.0", "dev": "v0.0.0",
	} {
		assert.Equal(t, want, numbered(version))
	}
}
