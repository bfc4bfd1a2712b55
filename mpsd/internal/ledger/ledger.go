// Package ledger stores what the next mpsd must know: who holds which shares,
// and what was done to the GPUs. A file is whole or absent, and is valid for
// one boot. Whether a share fits is decided in package placement.
package ledger

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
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
