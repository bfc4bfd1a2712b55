package daemonset

import (
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"mpshare.dev/mpshare/internal/api"
)

func TestRequestEndsByItself(t *testing.T) {
	now := time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)
	for request, active := range map[uninstallRequest]bool{
		"2030-01-01T12:00:00.5Z": true, "2030-01-01T11:59:59Z": false, "": false, "yes": false,
	} {
		require.Equal(t, active, request.active(now), request)
	}
}

func TestUninstallWaitsForEveryNode(t *testing.T) {
	var pod corev1.Pod
	pod.Name, pod.Spec.NodeName = "mpshare-x", "gpu-1"
	const silent = `pod "mpshare-x", on node "gpu-1", has not answered`
	for _, tc := range []struct {
		name, answer string
		nodes        int
		want         []string
	}{
		{"it has let go", report{Request: "now"}.encode(), 1, nil},
		{"it has not answered", "", 1, []string{silent}},
		{"it answered an earlier uninstall", report{Request: "before"}.encode(), 1, []string{silent}},
		{"its answer stays text", report{"now", "a\x1b[2J"}.encode(), 1, []string{`node "gpu-1" is waiting for a\x1b[2J`}},
		{"another node is between pods", report{Request: "now"}.encode(), 2, []string{"the DaemonSet has a pod on 1 of its 2 nodes"}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			require.Equal(t, tc.want, describeUndrained("now", tc.nodes, []corev1.Pod{pod}, map[string]string{"mpshare-x": tc.answer}))
		})
	}
}

func TestHeldBy(t *testing.T) {
	require.Empty(t, heldBy(api.Status{}))
	require.Equal(t, "mpsd to let go of the driver", heldBy(api.Status{DriverRoot: "/"}))
	require.Equal(t, "mpsd to let go of the driver", heldBy(api.Status{Starting: true}))
	var status api.Status
	for i := range 12 { // Two shares each.
		status.Shares = append(status.Shares, api.ShareStatus{Kind: api.KindPod, Namespace: "a", Pod: strconv.Itoa(i / 2)})
	}
	require.Equal(t, `pod "a/0", pod "a/1", pod "a/2", pod "a/3" and 2 more`, heldBy(status))
}
