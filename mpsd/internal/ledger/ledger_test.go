package ledger

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/request"
)

// These two set every field, and are what testdata/v1-request holds. testdata/v1 is from the first release.
var (
	sampleHolder = Holder{
		Holder:      api.Holder{Kind: api.KindPod, ID: "uid-1", Namespace: "team-a", Name: "web"},
		Annotations: map[string]string{"mpshare.dev/app.memory": "4Gi", "mpshare.dev/app.compute": "25", "mpshare.dev/app.priority": "low"},
		Request: request.Pod{Containers: []string{"web"}, Requests: []request.Request{{
			Name: "app", Memory: 4096, Part: request.Ratio{Num: 1, Den: 3}, Compute: 25, HasCeiling: true,
			GPUs: 1, Models: []string{"H100"}, UUIDs: []string{"MIG-1"}, LowPriority: true,
		}}},
		Shares: []booking.Share{{
			Name: "app", Slices: []booking.Slice{{UUID: "MIG-1", Pool: "MIG-1", Memory: 4096}},
			Compute: 25, Ceiling: 25, CeilingLoweredFrom: 50, LowPriority: true,
		}},
		BookedAt: time.Date(2026, 12, 25, 7, 0, 0, 0, time.UTC),
		Sandbox:  "sandbox-1", Process: proc.ID{PID: 40, Start: 400}, Claim: "claim-1", Stopped: true,
		Containers: []Container{
			{ID: "c-1", Name: "app", Share: "app", UID: 1000, Process: proc.ID{PID: 41, Start: 410}, Cgroup: "/pods/c-1"},
		},
	}
	sampleNode = Node{
		Modes: map[string]int{"GPU-2": 2}, DrainAll: true, Drained: []string{"GPU-1"}, DrainedFor: "a driver upgrade",
		Xids: map[string]uint64{"GPU-1": 48},
		Seen: node.Node{Driver: "580.126.09", GPUs: []node.GPU{
			{UUID: "MIG-1", Model: "H100 MIG", Memory: 47488, SMs: 60, Capability: "9.0", Minor: 1, Parent: "GPU-1"},
		}},
	}
)

func requireSamples(t *testing.T, l Ledger, holder Holder) {
	t.Helper()
	holders, err := l.Holders()
	require.NoError(t, err)
	require.Equal(t, []Holder{holder}, holders)
	saved, err := l.Node()
	require.NoError(t, err)
	require.Equal(t, sampleNode, saved)
}

func withSamples(t *testing.T) Ledger {
	t.Helper()
	l := In(t.TempDir(), "boot-1")
	require.NoError(t, l.Save(sampleHolder))
	require.NoError(t, l.SaveNode(sampleNode))
	return l
}

func TestWhatIsSavedIsRead(t *testing.T) { requireSamples(t, withSamples(t), sampleHolder) }

func TestVersion1OpensWhole(t *testing.T) {
	released := sampleHolder
	released.Request, released.Shares = request.Pod{}, slices.Clone(released.Shares)
	released.Shares[0].CeilingLoweredFrom = 0
	for sample, holder := range map[string]Holder{"testdata/v1": released, "testdata/v1-request": sampleHolder} {
		dir := t.TempDir()
		require.NoError(t, os.CopyFS(dir, os.DirFS(sample)))
		requireSamples(t, In(dir, "boot-1"), holder)
	}
}

func TestWhatIsSavedOnlyAddsToWhatTheFirstReleaseReads(t *testing.T) {
	added := regexp.MustCompile(`"request":\{.*?\},("shares")|"ceilingLoweredFrom":50,`)
	saved, released := withSamples(t), In("testdata/v1", "boot-1")
	for ours, theirs := range map[string]string{
		saved.holderPath(sampleHolder.Key()): released.holderPath(sampleHolder.Key()), saved.nodePath(): released.nodePath(),
	} {
		got, err := os.ReadFile(ours)
		require.NoError(t, err)
		want, err := os.ReadFile(theirs)
		require.NoError(t, err)
		assert.JSONEq(t, string(want), added.ReplaceAllString(string(got), "$1"))
	}
}

func TestState(t *testing.T) {
	self, err := proc.Find(os.Getpid())
	require.NoError(t, err)
	alive, exited := self.ID, proc.ID{PID: self.PID, Start: self.Start - 1}
	pod, lone := api.Holder{Kind: api.KindPod}, api.Holder{Kind: api.KindContainer}
	for _, tc := range []struct {
		name   string
		holder Holder
		want   State
		keeps  bool
	}{
		{"just booked", Holder{Holder: lone, BookedAt: time.Now()}, Pending, true},
		{"booked long ago", Holder{Holder: lone}, Expired, false},
		{"a pod between containers", Holder{Holder: pod, Process: alive, Containers: []Container{{Process: exited}}}, Active, true},
		{"a pod with no sandbox process", Holder{Holder: pod, Containers: []Container{{Process: exited}}}, Active, true},
		{"a pod whose sandbox died", Holder{Holder: pod, Process: exited}, SandboxExited, false},
		{"a claim outlasts a sandbox", Holder{Holder: pod, Process: exited, Claim: "c"}, Claimed, true},
		{"a stop ends a claim", Holder{Holder: pod, Process: alive, Claim: "c", Stopped: true}, Stopping, false},
		{"a lone container runs", Holder{Holder: lone, Containers: []Container{{Process: alive}}}, Active, true},
		{"a lone container has exited", Holder{Holder: lone, Containers: []Container{{Process: exited}}}, ProcessExited, false},
	} {
		assert.Equal(t, tc.want, tc.holder.State(), tc.name)
		assert.Equal(t, tc.keeps, tc.holder.State().KeepsShares(), tc.name)
	}
}

func TestAnotherBootsRecordsAreDropped(t *testing.T) {
	l := In(withSamples(t).dir, "boot-2")
	holders, err := l.Holders()
	require.NoError(t, err)
	assert.Empty(t, holders)
	assert.NoFileExists(t, l.holderPath(sampleHolder.Key()))
	saved, err := l.Node()
	require.NoError(t, err)
	assert.Zero(t, saved, "a drain ends with its boot")
}

func TestDamageSpoilsOneRecordOnly(t *testing.T) {
	for name, content := range map[string]string{
		"empty": "", "cut short": `{"version":1,"boot":"boot-1","rec`, "other JSON": `[]`, "no header": `{}`,
		"no shares": `{"version":1,"boot":"boot-1","record":{"kind":"pod"}}`,
	} {
		t.Run(name, func(t *testing.T) {
			l := withSamples(t)
			damaged := l.holderPath(api.Holder{Kind: api.KindPod}.Key())
			require.NoError(t, os.WriteFile(damaged, []byte(content), 0o600))
			holders, err := l.Holders()
			require.ErrorContains(t, err, damaged)
			assert.Equal(t, []Holder{sampleHolder}, holders)
			requireSamples(t, l, sampleHolder)
		})
	}
}

func TestANewerReleasesRecordIsKept(t *testing.T) {
	l := In(t.TempDir(), "boot-1")
	require.NoError(t, l.Save(sampleHolder))
	path := l.holderPath(sampleHolder.Key())
	require.NoError(t, os.WriteFile(path, []byte(`{"version":2,"boot":"boot-1","record":7}`), 0o600))
	_, err := l.Holders()
	require.ErrorIs(t, err, ErrNewer)
	assert.FileExists(t, path)
}

func TestNoNameBecomesAPath(t *testing.T) {
	l, hostile := In(t.TempDir(), "boot-1"), sampleHolder
	hostile.ID, hostile.Name = "../../x\n", strings.Repeat("/", 5000)
	require.NoError(t, l.Save(hostile))
	files, err := filepath.Glob(l.holderDir() + "/*")
	require.NoError(t, err)
	require.Len(t, files, 1)
	assert.Regexp(t, `^[0-9a-f]{32}\.json$`, filepath.Base(files[0]))
}
