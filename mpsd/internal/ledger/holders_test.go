package ledger

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
)

// runningHolder is the sample, with this process as its container.
func runningHolder(t *testing.T) Holder {
	self, err := proc.Find(os.Getpid())
	require.NoError(t, err)
	h := sampleHolder
	h.Containers = []Container{{ID: "c-2", Name: "app", Share: "app", Process: self.ID}}
	return h
}

func TestABackupStandsInForALostRecord(t *testing.T) {
	h := runningHolder(t)
	for name, lose := range map[string]func(l Ledger) error{
		"the state directory is removed": func(l Ledger) error { return os.RemoveAll(l.dir) },
		"the record is cut short":        func(l Ledger) error { return os.Truncate(l.holderPath(h.Key()), 40) },
		"it missed a container":          func(l Ledger) error { return write(l.holderPath(h.Key()), l.boot, storeHolder(sampleHolder)) },
	} {
		l := In(t.TempDir(), "boot-1")
		require.NoError(t, l.Save(h))
		require.NoError(t, lose(l))
		holders, err := l.Holders()
		assert.NotErrorIs(t, err, ErrUnreadable, name)
		assert.Equal(t, []Holder{h}, holders, name)
		require.NoError(t, l.Remove(h.Key()))
		assert.NoDirExists(t, l.backupDir(), name)
	}
}

func TestWhatTheFirstReleaseFreedStaysFree(t *testing.T) {
	claimed := sampleHolder
	claimed.Stopped, claimed.Containers = false, []Container{{Process: proc.ID{PID: os.Getpid()}}} // It has exited.
	l := In(t.TempDir(), "boot-1")
	require.NoError(t, l.Save(claimed))
	require.NoError(t, os.Remove(l.holderPath(claimed.Key())))
	holders, err := l.Holders()
	require.NoError(t, err)
	assert.Empty(t, holders)
	assert.NoDirExists(t, l.backupDir())
}

func TestAReadErrorRemovesNothing(t *testing.T) {
	l := In(t.TempDir(), "boot-1")
	path := l.holderPath(sampleHolder.Key())
	require.NoError(t, os.MkdirAll(l.holderDir(), 0o700))
	require.NoError(t, os.Symlink(path, path)) // Even root can't read a loop.
	_, err := l.Holders()
	require.ErrorIs(t, err, ErrUnreadable)
	_, err = os.Lstat(path)
	require.NoError(t, err)
}

func TestReportsOfVersion1AreReadByMpsdAndThePlugin(t *testing.T) {
	const sample = "testdata/v1-reports"
	lists := []api.SkipList{{Since: sampleHolder.BookedAt, Patterns: []string{"istio-*"}}}
	ungranted := api.UngrantedContainer{
		At: sampleHolder.BookedAt, Holder: sampleHolder.Holder, Container: "app", ID: "c-1", Message: "it had no GPU",
	}
	want := Reports{api.PluginReport{SkipLists: lists, Ungranted: []api.UngrantedContainer{ungranted}}, []string{"c-0", "c-1"}}
	saved := In(t.TempDir(), "boot-1")
	require.NoError(t, saved.SaveReports(want))
	for _, l := range []Ledger{In(sample, "boot-1"), saved} {
		got, err := l.Reports()
		require.NoError(t, err)
		assert.Equal(t, want, got)
		read, err := api.ReadSkipLists(api.SocketIn(l.dir))
		require.NoError(t, err)
		assert.Equal(t, lists, read)
	}
}
