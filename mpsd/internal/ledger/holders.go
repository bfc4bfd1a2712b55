package ledger

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/booking"
)

// A holder that has had a container has a backup of its record, beside the state directory, so that it outlasts that
// directory's removal. The first release neither updates nor removes a backup. So one counts only while a container
// that it names still runs, which no release frees a share under.

var (
	// ErrUnreadable means that a record is there and may be sound, so what its holder has is unknown.
	ErrUnreadable = errors.New("a record of the ledger can't be read")
	// ErrNoBackup means that a record has been written, and its backup has not.
	ErrNoBackup = errors.New("the record has no backup")
)

const recordSuffix = ".json"

func (l Ledger) holderDir() string            { return filepath.Join(l.dir, "ledger") }
func (l Ledger) backupDir() string            { return filepath.Clean(l.dir) + "-backup" }
func (l Ledger) holderPath(key string) string { return filepath.Join(l.holderDir(), key+recordSuffix) }
func (l Ledger) backupPath(key string) string { return filepath.Join(l.backupDir(), key+recordSuffix) }

func needsBackup(h Holder) bool { return len(h.Containers) > 0 }

// Save writes a holder's record, and its backup even if that fails.
func (l Ledger) Save(h Holder) error {
	stored := storeHolder(h)
	err := write(l.holderPath(h.Key()), l.boot, stored)
	if !needsBackup(h) {
		return err
	}
	if backupErr := write(l.backupPath(h.Key()), l.boot, stored); err == nil && backupErr != nil {
		return fmt.Errorf("%w: %w", ErrNoBackup, backupErr)
	}
	return err
}

// Remove removes a holder's record, if it has one.
func (l Ledger) Remove(key string) error {
	return errors.Join(l.removeBackup(key), removeIfThere(l.holderPath(key)))
}

func (l Ledger) removeBackup(key string) error {
	err := removeIfThere(l.backupPath(key))
	_ = os.Remove(l.backupDir()) // It goes with the last backup.
	return err
}

func removeIfThere(path string) error {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) { // A read-only file system would refuse even then.
		return nil
	}
	return os.Remove(path)
}

// Missing returns the keys of the holders whose record or backup is not there.
func (l Ledger) Missing(holders []Holder) (keys []string) {
	if len(holders) == 0 {
		return nil
	}
	records, backups := keysIn(l.holderDir()), keysIn(l.backupDir())
	for _, h := range holders {
		if key := h.Key(); !records[key] || needsBackup(h) && !backups[key] {
			keys = append(keys, key)
		}
	}
	return keys
}

func keysIn(dir string) map[string]bool {
	entries, _ := os.ReadDir(dir) // What can't be listed is written again.
	keys := map[string]bool{}
	for _, entry := range entries {
		keys[strings.TrimSuffix(entry.Name(), recordSuffix)] = true
	}
	return keys
}

// Holders reads every record, or its backup. A bad file doesn't spoil the rest, and is reported in the error.
// It is removed only if what it says is known to be useless.
func (l Ledger) Holders() ([]Holder, error) {
	records, backups := l.readFolder(l.holderDir()), l.readFolder(l.backupDir())
	for key, backup := range backups.holders {
		record, recorded := records.holders[key]
		unrecorded := slices.ContainsFunc(backup.Running(), func(c Container) bool {
			return !slices.ContainsFunc(record.Containers, func(known Container) bool { return known.Process == c.Process })
		})
		switch {
		case recorded && !record.BookedAt.Equal(backup.BookedAt), !recorded && !unrecorded:
			_ = l.removeBackup(key) // If it stays, it is passed over again.
		case unrecorded: // The record is lost, or was unwritable when that container started.
			records.holders[key] = backup
		}
	}
	_ = os.Remove(l.backupDir()) // It goes with the last backup.
	problems := slices.Concat(records.damaged, backups.damaged)
	for _, unread := range []map[string]error{records.unread, backups.unread} {
		for key, err := range unread {
			if _, known := records.holders[key]; !known {
				err = fmt.Errorf("%w: %w", ErrUnreadable, err)
			}
			problems = append(problems, err)
		}
	}
	return slices.Collect(maps.Values(records.holders)), errors.Join(problems...)
}

// folder is what a folder of records has, by key. If it can't be listed, unread has that under the empty key.
type folder struct {
	holders map[string]Holder
	unread  map[string]error
	damaged []error
}

func (l Ledger) readFolder(dir string) folder {
	f := folder{holders: map[string]Holder{}, unread: map[string]error{}}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		f.unread[""] = err
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if strings.HasPrefix(entry.Name(), ".") { // A write that a crash cut short.
			_ = os.Remove(path)
			continue
		}
		key, isRecord := strings.CutSuffix(entry.Name(), recordSuffix)
		stored, err := read[storedHolder](path, l.boot)
		holder := loadHolder(stored)
		if err == nil && (!isRecord || holder.Key() != key || !wellFormed(holder.Shares)) {
			err = fmt.Errorf("%s: not a holder's record", path)
		}
		switch _, unread := errors.AsType[*fs.PathError](err); {
		case err == nil:
			f.holders[key] = holder
		case unread && isRecord:
			f.unread[key] = err
		case errors.Is(err, ErrNewer):
			f.damaged = append(f.damaged, err)
		case errors.Is(err, errOtherBoot):
			_ = os.Remove(path) // If it stays, it is passed over again.
		default:
			_ = os.Remove(path)
			f.damaged = append(f.damaged, err)
		}
	}
	return f
}

func wellFormed(shares []booking.Share) bool {
	return len(shares) > 0 && !slices.ContainsFunc(shares, func(share booking.Share) bool { return len(share.Slices) == 0 })
}
