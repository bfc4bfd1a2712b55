package daemonset

import (
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"
	"time"

	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"mpshare.dev/mpshare/internal/api"
)

const activeRequest uninstallRequest = "2999-01-01T00:00:00Z"

// newAgent has an API server that takes every patch and passes it on, and no mpsd.
func newAgent(t *testing.T) (a *agent, patches chan string) {
	t.Helper()
	patches = make(chan string, 10)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		assert.NoError(t, err)
		patches <- r.URL.Path + " " + string(body)
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, "{}")
	}))
	t.Cleanup(server.Close)
	log, _ := test.NewNullLogger()
	socket := filepath.Join(t.TempDir(), "s")
	a = &agent{
		AgentOptions: AgentOptions{Socket: socket, Pod: "agent"}, log: log, mpsd: api.NewClient(socket), started: time.Now(),
		release: Release{Client: kubernetes.NewForConfigOrDie(&rest.Config{Host: server.URL}), Namespace: "ns", Name: "mpshare"},
	}
	a.status = func() (api.Status, error) { return a.mpsd.Status(t.Context()) }
	return a, patches
}

// serveMpsd answers with one status, and passes on the drains that it is asked for.
func serveMpsd(t *testing.T, a *agent, status api.Status) (drains chan api.DrainRequest, stop func()) {
	t.Helper()
	drains = make(chan api.DrainRequest, 10)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: a.Socket})
	require.NoError(t, err)
	listener.SetUnlinkOnClose(false)
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == api.RouteStatus {
			assert.NoError(t, json.NewEncoder(w).Encode(status))
			return
		}
		var request api.DrainRequest
		assert.NoError(t, json.NewDecoder(r.Body).Decode(&request))
		drains <- request
		assert.NoError(t, json.NewEncoder(w).Encode(api.DrainReply{}))
	})
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler}}
	server.Start()
	t.Cleanup(server.Close)
	return drains, server.Close
}

func TestANewAgentKeepsADrainUntilItHasHeardFromTheCluster(t *testing.T) {
	a, _ := newAgent(t)
	drains, _ := serveMpsd(t, a, api.Status{DrainedFor: forUninstall})
	require.NoError(t, a.reconcile(t.Context(), time.Now()))
	a.operator.Store(&need{})
	require.NoError(t, a.reconcile(t.Context(), time.Now()))
	require.Empty(t, drains)

	a.request.Store(new(uninstallRequest))
	require.NoError(t, a.reconcile(t.Context(), time.Now()))
	require.Len(t, drains, 1)
	require.Equal(t, api.DrainRequest{For: forUninstall, Undo: true}, <-drains)
}

func TestForceAfterCountsOnlyWhileTheOperatorEvicts(t *testing.T) {
	a, _ := newAgent(t)
	drains, _ := serveMpsd(t, a, api.Status{DrainedFor: forUpgrade, Shares: []api.ShareStatus{{Pod: "web"}}})
	reconcileAt := func(minute int, evicting bool) {
		a.operator.Store(&need{drainFor: forUpgrade, evicting: evicting})
		require.NoError(t, a.reconcile(t.Context(), a.started.Add(time.Duration(minute)*time.Minute)))
	}
	reconcileAt(0, true)
	reconcileAt(60, true)
	require.Empty(t, drains, "without ForceAfter it waits")

	a.ForceAfter = 10 * time.Minute
	reconcileAt(61, false)
	reconcileAt(100, true)
	reconcileAt(109, true)
	require.Empty(t, drains)
	reconcileAt(110, true)
	require.Len(t, drains, 1)
	require.Equal(t, api.DrainRequest{For: forUpgrade, Force: true}, <-drains)
}

// The driver manager pauses the deploy labels for each attempt, and restores them when it finds the driver in use.
// After its tenth restart the Operator sets upgrade-failed, and the attempts go on.
func TestAFailedUpgradeKeepsTheDrainAndTheForceAfterClock(t *testing.T) {
	a, _ := newAgent(t)
	a.ForceAfter = time.Hour
	drains, _ := serveMpsd(t, a, api.Status{DrainedFor: forUpgrade, Shares: []api.ShareStatus{{Pod: "web"}}})
	const paused = "paused-for-driver-upgrade"
	for _, step := range []struct {
		minute           int
		state, validator string
	}{
		{0, "cordon-required", "true"}, {1, "wait-for-jobs-required", "true"},
		{70, "pod-deletion-required", "true"}, {71, "drain-required", "true"},
		{72, "pod-restart-required", "true"}, {73, "pod-restart-required", paused}, {74, "pod-restart-required", "true"},
		{100, "upgrade-failed", "true"}, {105, "upgrade-failed", paused}, {106, "upgrade-failed", "true"}, {130, "upgrade-failed", "true"},
	} {
		require.Empty(t, drains, "before minute %d", step.minute)
		labels := map[string]string{upgradeStateLabel: step.state, deployLabelPrefix + "operator-validator": step.validator}
		a.operator.Store(new(operatorNeed(labels)))
		require.NoError(t, a.reconcile(t.Context(), a.started.Add(time.Duration(step.minute)*time.Minute)))
	}
	require.Len(t, drains, 1)
	require.Equal(t, api.DrainRequest{For: forUpgrade, Force: true}, <-drains)
}

func TestThePodHoldsUpAnUpgradeUntilMpsdHasLetGo(t *testing.T) {
	upgrade := need{drainFor: forUpgrade}
	for _, tc := range []struct {
		name   string
		need   need
		status api.Status
		err    error
		want   string
	}{
		{"an idle node may take a share at any moment", need{}, api.Status{}, nil, "true"},
		{"the drain has yet to begin", upgrade, api.Status{}, nil, "true"},
		{"a share is left", upgrade, api.Status{DrainedFor: forUpgrade, Shares: []api.ShareStatus{{Pod: "web"}}}, nil, "true"},
		{"mpsd has the driver open", upgrade, api.Status{DrainedFor: forUpgrade, DriverRoot: "/"}, nil, "true"},
		{"mpsd is away", upgrade, api.Status{}, io.EOF, "true"},
		{"mpsd has let go", upgrade, api.Status{DrainedFor: forUpgrade}, nil, "false"},
		{"the upgrade is over", need{}, api.Status{DrainedFor: forUpgrade}, nil, "true"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			a, patches := newAgent(t)
			serveMpsd(t, a, tc.status)
			a.LabelPod, a.status = true, func() (api.Status, error) { return tc.status, tc.err }
			a.request.Store(new(uninstallRequest))
			a.operator.Store(&tc.need)
			for range 2 {
				require.ErrorIs(t, a.reconcile(t.Context(), a.started.Add(time.Hour)), tc.err)
			}
			require.Len(t, patches, 1)
			want := `{"metadata": {"labels": {"mpshare.dev/holds-driver": "` + tc.want + `"}}}`
			require.Equal(t, "/api/v1/namespaces/ns/pods/agent/status "+want, <-patches)
		})
	}
}

func TestUninstallWithoutMpsd(t *testing.T) {
	released := report{Request: activeRequest}
	reportAfter := func(a *agent, d time.Duration) report {
		a.request.Store(new(activeRequest))
		_ = a.reconcile(t.Context(), a.started.Add(d)) // The report says what failed.
		return a.reported
	}
	t.Run("one that never ran holds nothing", func(t *testing.T) {
		a, _ := newAgent(t)
		require.Contains(t, reportAfter(a, 0).WaitingFor, "mpsd is not running")
		require.Equal(t, released, reportAfter(a, time.Minute))
	})
	t.Run("one that has died may have left MPS running", func(t *testing.T) {
		a, _ := newAgent(t)
		_, stop := serveMpsd(t, a, api.Status{})
		stop()
		require.Contains(t, reportAfter(a, time.Minute).WaitingFor, "mpsd is not running")
	})
	t.Run("one that stops after it has let go stays released", func(t *testing.T) {
		a, _ := newAgent(t)
		_, stop := serveMpsd(t, a, api.Status{DrainedFor: forUninstall})
		require.Equal(t, released, reportAfter(a, 0))
		stop()
		require.Equal(t, released, reportAfter(a, 0))
	})
}
