package setup

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheJournalIsWrittenAsTheFirstReleaseWroteIt(t *testing.T) {
	want, err := os.ReadFile("testdata/v1/setup.json")
	require.NoError(t, err)
	f := newFixture(t, "v2.4.2", map[string]string{mainConfig: "version = 3\n"})
	f.apply(func(h Host, names []string) (*Plan, error) {
		p, err := newPlan(h, names)
		require.NoError(t, err)
		p.target = containerdTarget
		return p, p.write(mainConfig, "version = 3\n# set up\n", restartUnit("containerd"))
	}, false)
	require.JSONEq(t, string(want), f.text(journalFile))
}

func TestTheFirstReleasesJournalCanBeUndone(t *testing.T) {
	journal, err := os.ReadFile("testdata/v1/setup.json")
	require.NoError(t, err)
	f := newFixture(t, "v2.4.2", map[string]string{
		journalFile: string(journal), mainConfig: "version = 3\n# set up\n", backupOf(mainConfig): "version = 3\n",
	})
	require.Contains(t, f.apply(Undo, false, "containerd"), mainConfig)
	require.Equal(t, "version = 3\n", f.text(mainConfig))
	require.NoFileExists(t, f.path(journalFile))
}
