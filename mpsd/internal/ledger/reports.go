package ledger

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"mpshare.dev/mpshare/internal/api"
)

// Reports is what the NRI plugin has reported. It is stored in the API's form, as the plugin reads it back.
type Reports struct {
	api.PluginReport
	// Counted has the ids of more ungranted containers than are kept whole.
	Counted []string `json:"counted,omitempty"`
}

func (l Ledger) reportsPath() string { return filepath.Join(l.dir, api.ReportsFile) }

// SaveReports writes the plugin's reports.
func (l Ledger) SaveReports(r Reports) error { return write(l.reportsPath(), l.boot, r) }

// Reports reads the plugin's reports, of which there are none at the first start of a boot.
func (l Ledger) Reports() (Reports, error) {
	r, err := read[Reports](l.reportsPath(), l.boot)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errOtherBoot) {
		err = nil
	}
	return r, err
}

// HasReports reports whether their file is there.
func (l Ledger) HasReports() bool {
	_, err := os.Stat(l.reportsPath())
	return err == nil
}
