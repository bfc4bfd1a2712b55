package hook

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// recordsDir is apart from mpsd's state, so that it outlasts a lost ledger.
const recordsDir = "/run/mpshare-runtime"

// records is a folder with a file for each container that the wrapper has started with
// a share. The file has the variables that exec must set, each ended by a NUL.
// mpshare-nomad reads them too, to learn which of its devices are in use.
type records string

func (r records) path(id string) string {
	if !longID.MatchString(id) { // A person chose it.
		id = holderOf(id).Key()
	}
	return filepath.Join(string(r), id)
}

func (r records) write(id string, env []string) error {
	if err := os.MkdirAll(string(r), 0o700); err != nil {
		return err
	}
	return os.WriteFile(r.path(id), []byte(strings.Join(env, "\x00")+"\x00"), 0o600)
}

// read returns nil for a container that has no share, as all of a rootless engine's are.
func (r records) read(id string) ([]string, error) {
	data, err := os.ReadFile(r.path(id))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil, nil
	}
	return strings.FieldsFunc(string(data), func(r rune) bool { return r == 0 }), err
}

func (r records) remove(id string) { _ = os.Remove(r.path(id)) }
