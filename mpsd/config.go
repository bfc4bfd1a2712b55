package mpsd

import (
	"strings"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/configfile"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

// loadConfig returns the config to run with, and a problem if that is not the file's.
//
// An mpsd that starts itself again, as for a drain, keeps its config. So does one that finds the file
// broken while shares are held: if it exited, nothing would enforce them.
func loadConfig(path string, store ledger.Ledger, reexecuted bool) (config.Config, *problem.Problem, error) {
	cfg, broken := configfile.Load(path)
	applied, unsaved := store.Config()
	switch {
	case unsaved != nil || !reexecuted && (broken == nil || !store.HasHolders()):
		return cfg, nil, broken
	case broken == nil:
		return applied, nil, nil
	}
	return applied, problem.ConfigInvalid.New("%s", strings.TrimPrefix(broken.Error(), "config: ")).
		WithRemedy("mpsd runs with the config that it had before; correct the file, and restart mpsd"), nil
}

// saveConfig is for the next mpsd. If it fails, that one reads the file.
func (d *daemon) saveConfig() {
	if err := d.store.SaveConfig(d.config); err != nil {
		d.log.WithError(err).Warn("can't record the config that mpsd runs with")
	}
}
