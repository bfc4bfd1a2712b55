// Package ledger stores what the next mpsd must know: who holds which shares,
// and what was done to the GPUs. A file is whole or absent, and is valid for
// one boot. Whether a share fits is decided in package placement.
package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/booking"
)

var errOtherBoot = errors.New("written before the last boot")

// ErrNewer means that a later release wrote a file, which this one must neither read nor remove.
var ErrNewer = errors.New("written by a newer mpshare; upgrade again, or drain the node with that release first")

// Ledger is a state directory.
type Ledger struct{ dir, boot string }

// BootID identifies this boot.
func BootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id)), err
}

// In returns the ledger in a state directory.
func In(stateDir, boot string) Ledger { return Ledger{dir: stateDir, boot: boot} }

func (l Ledger) holderDir() string            { return filepath.Join(l.dir, "ledger") }
func (l Ledger) holderPath(key string) string { return filepath.Join(l.holderDir(), key+".json") }

// Save writes a holder's record.
func (l Ledger) Save(h Holder) error { return write(l.holderPath(h.Key()), l.boot, storeHolder(h)) }

// Remove removes a holder's record, if it has one.
func (l Ledger) Remove(key string) error {
	if err := os.Remove(l.holderPath(key)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Holders reads every record. A damaged file doesn't spoil the rest: it is
// reported in the error and removed, unless it is a newer release's.
func (l Ledger) Holders() ([]Holder, error) {
	entries, err := os.ReadDir(l.holderDir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var holders []Holder
	problems := []error{err}
	for _, entry := range entries {
		path := filepath.Join(l.holderDir(), entry.Name())
		if strings.HasPrefix(entry.Name(), ".") { // A write that a crash cut short.
			_ = os.Remove(path)
			continue
		}
		stored, err := read[storedHolder](path, l.boot)
		holder := loadHolder(stored)
		if err == nil && (l.holderPath(holder.Key()) != path || !wellFormed(holder.Shares)) {
			err = fmt.Errorf("%s: not a holder's record", path)
		}
		if err == nil {
			holders = append(holders, holder)
			continue
		}
		if !errors.Is(err, ErrNewer) {
			_ = os.Remove(path) // If it stays, it is passed over again.
		}
		if !errors.Is(err, errOtherBoot) {
			problems = append(problems, err)
		}
	}
	return holders, errors.Join(problems...)
}

func wellFormed(shares []booking.Share) bool {
	return len(shares) > 0 && !slices.ContainsFunc(shares, func(share booking.Share) bool { return len(share.Slices) == 0 })
}

func write[T any](path, boot string, record T) error {
	data, err := json.Marshal(file[T]{formatVersion, boot, record})
	if err != nil {
		return err
	}
	dir := filepath.Dir(path)
	// No fsync, which is for outlasting a boot. mpsd is the only writer, so one temporary name will do.
	temporary := filepath.Join(dir, "."+filepath.Base(path))
	err = os.MkdirAll(dir, 0o700)
	if err == nil {
		err = os.WriteFile(temporary, data, 0o600)
	}
	if err == nil {
		err = os.Rename(temporary, path)
	}
	if err != nil {
		_ = os.Remove(temporary)
	}
	return err
}

func read[T any](path, boot string) (T, error) {
	var none, record T
	data, err := os.ReadFile(path)
	if err != nil {
		return none, err
	}
	var stored file[json.RawMessage]
	err = json.Unmarshal(data, &stored)
	switch {
	case err != nil:
	case stored.Version < 1 || stored.Boot == "":
		err = errors.New("not a ledger file")
	case stored.Boot != boot:
		err = errOtherBoot
	case stored.Version > formatVersion:
		err = ErrNewer
	default:
		err = json.Unmarshal(stored.Record, &record)
	}
	if err != nil {
		return none, fmt.Errorf("%s: %w", path, err)
	}
	return record, nil
}
