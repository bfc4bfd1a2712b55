package request

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestADeclarationIsAllThatANewKeyNeeds(t *testing.T) {
	released := keys
	t.Cleanup(func() { keys = released })
	keys = append(Keys(), Key{Name: "nice-level", parseShare: setPriority})

	require.True(t, IsKey("mpshare.dev/app.nice-level"))
	pod, err := ParsePod(annotate("app.memory=1Gi|app.nice-level= low "))
	require.NoError(t, err)
	require.True(t, pod.Requests[0].LowPriority)

	pod, err = ParseLone(Lone(nil, strings.Fields("MPSHARE_MEMORY=1Gi MPSHARE_NICE_LEVEL=low")))
	require.NoError(t, err)
	require.True(t, pod.Requests[0].LowPriority)

	_, err = ParsePod(annotate("memory=1Gi|nice-level=7"))
	require.ErrorContains(t, err, `mpshare.dev/nice-level "7" is no priority`)
	_, err = ParseLone(annotate("memory=1Gi|nice-levl=low"))
	require.ErrorContains(t, err, "the nearest is mpshare.dev/nice-level, or MPSHARE_NICE_LEVEL as a variable")
}
