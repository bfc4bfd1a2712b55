package hook

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/refusal"
)

const askingSpec = `{
	"future": {"big": 18446744073709551616},
	"annotations": {"io.container.manager": "libpod"},
	"process": {"future": 1, "user": {"uid": 5, "gid": 0}, "env": [
		"NVIDIA_VISIBLE_DEVICES=all", "MPSHARE_MEMORY=4Gi", "CUDA_VISIBLE_DEVICES=0", "NVIDIA_VISIBLE_DEVICES=0"]},
	"mounts": [
		{"destination": "/a/b/c/d", "future": 2}, {"destination": "/dev/shm"}, {"destination": "/dev/shm/"}, {"destination": "/dev"}],
	"hooks": {"future": [], "createRuntime": [{"path": "/own", "future": 3}]},
	"linux": {
		"cgroupsPath": "machine.slice:libpod:abababababababababababababababababababababababababababababababab",
		"namespaces": [{"type": "user"}],
		"uidMappings": [{"containerID": 0, "hostID": 1000, "size": 10}], "gidMappings": [{"containerID": 0, "hostID": 1000, "size": 10}],
		"resources": {"devices": [{"allow": false, "future": 4}]}}
}`

func TestCreateAppliesTheGrantAndKeepsUnknownFields(t *testing.T) {
	m := &mpsd{}
	text, err := through(t, newHost(t, m), askingSpec, "create")
	require.NoError(t, err)

	require.Len(t, m.booked, 1)
	assert.Equal(t, testID, m.booked[0].Holder.ID)
	assert.Equal(t, map[string]string{"mpshare.dev/memory": "4Gi"}, m.booked[0].Annotations)
	assert.EqualValues(t, 1005, *m.booked[0].Spec.UID, "the host's uid")

	spec := specOf(t, text)
	require.NoError(t, edits.Describe(&spec).Carries(testGrant().Edits, []int{0}))
	assert.Equal(t, append([]string{"MPSHARE_MEMORY=4Gi", "CUDA_VISIBLE_DEVICES=0"}, testGrant().Edits.Env...), spec.Process.Env)
	assert.Len(t, spec.Mounts, 4, "both spellings of /dev/shm are replaced")
	assert.NotContains(t, text, "idmap")
	assert.Equal(t, []string{"mpshare-hook", "release", testID}, spec.Hooks.Poststop[0].Args)
	for _, kept := range []string{
		`"future":{"big":18446744073709551616}`, `"future":1`, `"future":[]`,
		`{"destination":"/a/b/c/d","future":2}`, `{"path":"/own","future":3}`, `{"allow":false,"future":4}`,
	} {
		assert.Contains(t, text, kept)
	}
}

func TestOtherSpecsAreNotTouched(t *testing.T) {
	const asks = `"process": {"env": ["MPSHARE_MEMORY=4Gi"]}`
	for name, text := range map[string]string{
		"it asks nothing":                    `{ "process" : {"env": ["A=b"]} }` + "\n",
		"it is not even JSON":                `nonsense`,
		"its variable is taken back":         `{"process": {"env": ["MPSHARE_MEMORY=4Gi", "MPSHARE_MEMORY="]}}`,
		"it only mentions mpshare":           `{"process": {"args": ["echo", "MPSHARE_MEMORY=1", "mpshare.dev/memory"]}}`,
		"a field has a type from the future": `{"hostname": {}, "process": {"args": ["a \u0026 b"]}}`,
		"it is huge":                         `{"hostname": "MPSHARE_` + strings.Repeat("a", maxSpec) + `"}`,
		"it is empty":                        "",
		"it is containerd's pod's":           `{"annotations": {"io.kubernetes.cri.container-type": "container"}, ` + asks + `}`,
		"it is CRI-O's":                      `{"annotations": {"io.container.manager": "cri-o"}, ` + asks + `}`,
		"it is cri-dockerd's":                `{"linux": {"cgroupsPath": "kubepods-pod1.slice:docker:1"}, ` + asks + `}`,
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, nil)
			for _, verb := range []string{"create", "exec"} {
				after, err := through(t, h, text, verb)
				require.NoError(t, err)
				assert.Equal(t, text, after)
			}
			var out strings.Builder
			require.NoError(t, precreate(h, strings.NewReader(text), &out))
			assert.Equal(t, text, out.String())
		})
	}
}

func TestExecGetsTheVariablesUntilTheContainerIsDeleted(t *testing.T) {
	m := &mpsd{}
	h := newHost(t, m)
	_, err := through(t, h, askingSpec, "create")
	require.NoError(t, err)

	const process = `{"future": 1, "env": ["NVIDIA_VISIBLE_DEVICES=all", "CUDA_VISIBLE_DEVICES=1"]}`
	require.NoError(t, h.intercept(parseCall([]string{"delete", testID})), "which fails on a running container")
	text, err := through(t, h, process, "exec")
	require.NoError(t, err)
	assert.JSONEq(t, `{"future": 1, "env": [
		"CUDA_VISIBLE_DEVICES=1", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=4096M", "NVIDIA_VISIBLE_DEVICES=void"]}`, text)

	require.NoError(t, h.intercept(parseCall([]string{"delete", "--force", testID})))
	assert.Equal(t, []string{testID}, m.released)
	text, err = through(t, h, process, "exec")
	require.NoError(t, err)
	assert.Equal(t, process, text)
}

func TestPrecreatesDecisionStands(t *testing.T) {
	full := refusal.New(refusal.NoCapacity, "it is full")
	m := &mpsd{refusals: []*refusal.Error{full}}
	h := newHost(t, m)
	for _, want := range []error{full, nil} {
		var once, twice strings.Builder
		require.NoError(t, precreate(h, strings.NewReader(askingSpec), &once))
		require.NoError(t, precreate(h, strings.NewReader(once.String()), &twice))
		text, err := through(t, h, twice.String(), "create")
		assert.Equal(t, want, err)
		assert.Equal(t, once.String(), text)
	}
	require.Len(t, m.booked, 1)
	assert.Equal(t, testID, m.booked[0].Holder.ID)
}

func TestAGrantThatCannotBeAppliedIsGivenBack(t *testing.T) {
	m := &mpsd{}
	h := newHost(t, m)
	h.cdiDirs = []string{t.TempDir()}
	text, err := through(t, h, askingSpec, "create")
	require.ErrorContains(t, err, "nvidia.com/gpu=GPU-a")
	assert.Equal(t, askingSpec, text)
	assert.Equal(t, []string{testID}, m.released)
}

func TestABookingWaitsOnlyWhileMpsdIsStarting(t *testing.T) {
	notReady := refusal.New(refusal.NotReady, "not yet")
	for starting, want := range map[bool]error{true: nil, false: notReady} {
		m := &mpsd{starting: starting, refusals: []*refusal.Error{notReady, notReady, notReady}}
		_, err := through(t, newHost(t, m), askingSpec, "create")
		assert.Equal(t, want, err)
	}
}

func TestARequestInASpecThatIsNotJSONIsRefused(t *testing.T) {
	_, err := through(t, newHost(t, nil), askingSpec+" runc ignores this", "create")
	require.ErrorContains(t, err, "read the container's spec")
}

func TestOnlyDockersOwnRestartExitsWithTheRefusal(t *testing.T) {
	const ranBefore = `{"HasBeenStartedBefore": true}`
	for _, tc := range []struct {
		name, state, policy string
		reason              refusal.Reason
		exits               bool
	}{
		{"a restore at boot", ranBefore, "always", refusal.NotReady, true},
		{"a restart during a drain", ranBefore, "unless-stopped", refusal.Draining, true},
		{"docker run", `{}`, "always", refusal.NotReady, false},
		{"docker start", `{"HasBeenStartedBefore": true, "HasBeenManuallyStopped": true}`, "always", refusal.NotReady, false},
		{"no restart policy", ranBefore, "no", refusal.NotReady, false},
		{"waiting won't cure it", ranBefore, "always", refusal.NoSuchGPU, false},
		{"Docker's files have another format", `[]`, "always", refusal.NotReady, false},
	} {
		t.Run(tc.name, func(t *testing.T) {
			dir := filepath.Join(t.TempDir(), "containers", testID)
			require.NoError(t, os.MkdirAll(dir, 0o700))
			require.NoError(t, os.WriteFile(dir+"/config.v2.json", []byte(tc.state), 0o600))
			require.NoError(t, os.WriteFile(dir+"/hostconfig.json", []byte(`{"RestartPolicy": {"Name": "`+tc.policy+`"}}`), 0o600))
			// It shares another container's network, so the mount is from that one's folder.
			hosts := filepath.Join(dir, "..", strings.Repeat("c", len(testID)), "hosts")
			spec := `{"process": {"args": ["serve"], "env": ["MPSHARE_MEMORY=4Gi"]}, "mounts": [{"source": "` + hosts + `"}]}`
			refused := refusal.New(tc.reason, "not now")

			text, err := through(t, newHost(t, &mpsd{refusals: slices.Repeat([]*refusal.Error{refused}, 2)}), spec, "create")
			if !tc.exits {
				assert.Equal(t, refused, err)
				assert.Equal(t, spec, text)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, []string{"/.mpshare-hook", "refuse", string(tc.reason), "not now"}, specOf(t, text).Process.Args)
		})
	}
}
