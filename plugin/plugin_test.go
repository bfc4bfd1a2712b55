package plugin

import (
	"testing"
	"time"

	nri "github.com/containerd/nri/pkg/adaptation"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
)

var (
	fourGiB   = map[string]string{"mpshare.dev/memory": "4Gi"}
	malformed = map[string]string{"mpshare.dev/memory": "4096"}
)

func requireOthersUnaffected(t *testing.T, n node) {
	t.Helper()
	for _, c := range []*container{newContainer(t, "app", nil), newContainer(t, "istio-proxy", fourGiB)} {
		adjust, err := n.create(t, c)
		require.NoError(t, err)
		assert.Empty(t, adjust.GetEnv())
		assert.Empty(t, adjust.GetCDIDevices())
		require.NoError(t, n.StartContainer(t.Context(), &nri.StartContainerRequest{Pod: c.pod, Container: c.Container}))
		c.requireUntouched(t)
	}
}

func TestAGrantReachesTheRuntimeAndTheNextMpsd(t *testing.T) {
	mpsd := new(fakeMPSD)
	n := startNode(t, nodeOptions{mpsd: mpsd})
	<-mpsd.sessions
	adjust, err := n.create(t, newContainer(t, "app", fourGiB))
	require.NoError(t, err)
	assert.Equal(t, "nvidia.com/gpu=GPU-a", adjust.GetCDIDevices()[0].GetName())
	assert.Equal(t, "4096", adjust.GetEnv()[0].GetValue())
	requireOthersUnaffected(t, n)

	require.NoError(t, mpsd.server.Close())
	restored := <-new(fakeMPSD).start(t, n.socket).restores
	assert.Equal(t, fourGiB, restored.Annotations)
	assert.Equal(t, []string{"GPU-a"}, restored.Containers[0].GPUs)
}

func TestWhatCannotBeGivenItsShareIsRefused(t *testing.T) {
	for _, tc := range []struct {
		name    string
		options nodeOptions
		cause   string
	}{
		{"mpsd is away", nodeOptions{}, "mpsd is not running"},
		{"containerd 2.0", nodeOptions{mpsd: new(fakeMPSD), runtime: api.Runtime{Name: "v2", Version: "v2.0.2"}}, "v2.0.2 drops"},
		{"CRI-O 1.33", nodeOptions{mpsd: new(fakeMPSD), runtime: api.Runtime{Name: "cri-o", Version: "1.33.4"}}, "CRI-O 1.33.4 drops"},
		{"CRI-O 1.34", nodeOptions{mpsd: new(fakeMPSD), runtime: api.Runtime{Name: "cri-o", Version: "1.34.1"}}, "no sandbox process"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			n := startNode(t, tc.options)
			app := newContainer(t, "app", fourGiB)
			app.pod.Pid = 0 // As CRI-O has it.
			_, err := n.create(t, app)
			require.ErrorContains(t, err, "mpshare: not-ready: ")
			require.ErrorContains(t, err, tc.cause)
			_, err = n.create(t, newContainer(t, "app", malformed))
			require.ErrorContains(t, err, "mpshare: invalid-request: ", "waiting won't cure that")
			requireOthersUnaffected(t, n)
		})
	}
}

func TestAFrozenMpsdIsARefusalBeforeNRIGivesUp(t *testing.T) {
	mpsd := &fakeMPSD{frozen: true}
	n := startNode(t, nodeOptions{mpsd: mpsd})
	<-mpsd.sessions
	_, err := n.create(t, newContainer(t, "app", fourGiB))
	require.ErrorContains(t, err, "mpsd did not answer in time")
	<-mpsd.sessions // It reconciles again, as that mpsd may be replaced.
}

func TestOnlyAContainerThatAsksAndHasNoGrantIsKilled(t *testing.T) {
	ungranted, otherPID := newContainer(t, "app", fourGiB), newContainer(t, "other-pid-namespace", fourGiB)
	otherPID.Id = "in-no-cgroup"
	ungranted.CreatedAt = time.Now().Add(time.Hour).UnixNano() // After the config was written.
	stopped := newContainer(t, "stopped", fourGiB)
	stopped.State = nri.ContainerState_CONTAINER_STOPPED // Its pid may be another process's by now.
	spared := []*container{
		newContainer(t, "plain", nil), newContainer(t, "istio-proxy", fourGiB),
		newContainer(t, "granted", fourGiB).withGate(), otherPID, stopped,
	}
	n := startNode(t, nodeOptions{existing: append(spared, ungranted)})
	ungranted.requireKilled(t, "asks for a share but has none")
	for _, c := range spared {
		c.requireUntouched(t)
	}

	late := newContainer(t, "app", malformed)
	late.CreatedAt = ungranted.CreatedAt
	err := n.StartContainer(t.Context(), &nri.StartContainerRequest{Pod: late.pod, Container: late.Container})
	require.ErrorContains(t, err, "asks for a share but has none")
	late.requireKilled(t, "asks for a share but has none")
}

func TestABrokenConfigKillsNoPossibleSidecar(t *testing.T) {
	sidecar := newContainer(t, "fluent-bit", fourGiB)
	startNode(t, nodeOptions{config: "skipContainers: [fluent-bit", existing: []*container{sidecar}})
	sidecar.requireUntouched(t)
}

func TestAGrantedContainerIsKilledOnNoAnswerOfMpsds(t *testing.T) {
	app := newContainer(t, "app", fourGiB).withGate()
	unready := &fakeMPSD{restoreRefusal: refusal.New(refusal.NotReady, "no driver yet")}
	n := startNode(t, nodeOptions{mpsd: unready, existing: []*container{app}})
	<-unready.restores
	<-unready.restores
	app.requireUntouched(t)
	_, err := n.create(t, newContainer(t, "app", fourGiB))
	require.ErrorContains(t, err, "no driver yet", "nothing new is booked before what runs is restored")

	require.NoError(t, unready.server.Close())
	<-(&fakeMPSD{restoreRefusal: refusal.New(refusal.NoCapacity, "the GPU is full")}).start(t, n.socket).sessions
	app.requireUntouched(t)
}

func TestWhatAnotherReleaseMayHaveLetThroughIsLeftRunning(t *testing.T) {
	app, sidecar := newContainer(t, "app", fourGiB).withGate(), newContainer(t, "envoy", fourGiB)
	helper := newContainer(t, "helper", map[string]string{"mpshare.dev/app.memory": "4Gi", "mpshare.dev/from-a-later-release": "1"})
	helper.CreatedAt = time.Now().Add(time.Hour).UnixNano()
	sidecar.pod.Pid = 0 // So it may be older than the config, whatever the clock's grain.
	startNode(t, nodeOptions{config: "skipContainers: [fluent-bit]", existing: []*container{app, sidecar, helper}})
	sidecar.requireUntouched(t)
	helper.requireUntouched(t)
}
