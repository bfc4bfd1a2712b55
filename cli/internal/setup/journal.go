package setup

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"
)

const (
	stateDir    = "/var/lib/mpshare"
	journalFile = stateDir + "/setup.json"
)

func backupOf(path string) string { return filepath.Join(stateDir, "backup", path) }

// journal is what setup has done to a host. It is saved before each change that it lists.
type journal struct {
	host  Host
	Files []record `json:"files"`
	// Dirs are the folders that setup made.
	Dirs []string `json:"dirs,omitempty"`
	// Units are those that setup enabled.
	Units []string `json:"units,omitempty"`
}

// record is a file that setup has written. If it had a text before, backupOf has that.
type record struct {
	Target  string        `json:"target"`
	Path    string        `json:"path"`
	Created bool          `json:"created"`
	Written []byte        `json:"written"`
	Reload  reloadCommand `json:"reader,omitempty"`
	// ReloadPending is set until setup has run Reload.
	ReloadPending bool `json:"unread,omitempty"`
}

func (j *journal) load(host Host) error {
	j.host = host
	data, err := os.ReadFile(host.path(journalFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if err := json.Unmarshal(data, j); err != nil {
		return fmt.Errorf("%s is damaged (%w); restore what you need from %s, and remove both", journalFile, err, backupOf(""))
	}
	return nil
}

// save leaves nothing behind once the journal is empty.
func (j *journal) save() error {
	path := j.host.path(journalFile)
	if len(j.Files)+len(j.Units) == 0 {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		_ = os.Remove(filepath.Dir(path)) // It may hold a backup that the operator needs.
		return nil
	}
	data, err := json.MarshalIndent(j, "", "  ")
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return renameio.WriteFile(path, data, 0o600) // Configs can hold registries' passwords.
}

func (j *journal) index(path string) int {
	return slices.IndexFunc(j.Files, func(r record) bool { return r.Path == path })
}

// add records a change that is about to be made. A file's second change is undone along with its first.
func (j *journal) add(c change) error {
	original := c.old
	if i := j.index(c.Path); i >= 0 {
		if reverted, err := j.revert(j.Files[i], c.old); err == nil {
			original = reverted
		}
		j.Files = slices.Delete(j.Files, i, i+1)
	}
	if original.exists {
		backup := j.host.path(backupOf(c.Path))
		if err := os.MkdirAll(filepath.Dir(backup), 0o700); err != nil {
			return err
		}
		if err := renameio.WriteFile(backup, []byte(original.text), 0o600); err != nil {
			return err
		}
	}
	c.Created, c.Written, c.ReloadPending = !original.exists, []byte(c.next.text), true
	j.Files = append(j.Files, c.record)
	j.Dirs = append(j.Dirs, j.host.missingDirs(c.Path)...)
	return j.save()
}

// remove drops a file that has been restored, with its backup and the folders that are now empty.
func (j *journal) remove(path string, keepBackup bool) error {
	j.Files = slices.DeleteFunc(j.Files, func(r record) bool { return r.Path == path })
	for dir := filepath.Dir(path); slices.Contains(j.Dirs, dir); dir = filepath.Dir(dir) {
		if err := os.Remove(j.host.path(dir)); err != nil {
			break
		}
		j.Dirs = slices.DeleteFunc(j.Dirs, func(made string) bool { return made == dir })
	}
	for name := backupOf(path); name != stateDir && !keepBackup; name = filepath.Dir(name) {
		_ = os.Remove(j.host.path(name)) // Other backups keep a folder.
	}
	return j.save()
}

func (j *journal) restarted(covers func(target string) bool) error {
	for i, r := range j.Files {
		j.Files[i].ReloadPending = r.ReloadPending && !covers(r.Target)
	}
	return j.save()
}
