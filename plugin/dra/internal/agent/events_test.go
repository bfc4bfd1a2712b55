package agent

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
)

func TestContainerThatRanWithoutItsShareGetsOneEvent(t *testing.T) {
	client := fake.NewClientset().CoreV1()
	pod := api.Holder{Kind: api.KindPod, ID: "uid", Namespace: "team", Name: "job"}
	status := api.Status{Ungranted: []api.UngrantedContainer{{At: time.Now(), Holder: pod, Container: "app", Message: "it had no GPU"}}}
	for range 2 { // As after a restart.
		a := &agent{status: func() (api.Status, error) { return status, nil }, events: &kube.Events{Client: client}}
		require.NoError(t, a.recordEvents(t.Context()))
	}
	events, err := client.Events("team").List(t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	require.Len(t, events.Items, 1)
	event := events.Items[0]
	require.Equal(t, []string{"job", "Warning", "ShareMissing", `Container "app": it had no GPU`},
		[]string{event.InvolvedObject.Name, event.Type, event.Reason, event.Message})
}
