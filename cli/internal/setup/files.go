package setup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"

	"mpshare.dev/mpshare/internal/document"
)

const configLimit document.Limit = 1

// content is a file's text. The zero value is no file.
type content struct {
	text   string
	exists bool
}

func (h Host) read(path string) (content, error) {
	info, err := os.Stat(h.path(path))
	if errors.Is(err, fs.ErrNotExist) {
		if target, err := os.Readlink(h.path(path)); err == nil {
			return content{}, fmt.Errorf("%s is a link to %s, which is missing", path, target)
		}
		return content{}, nil
	} else if err == nil && !info.Mode().IsRegular() {
		return content{}, fmt.Errorf("%s is not a plain file", path)
	}
	data, err := document.ReadFile(h.path(path), configLimit)
	return content{string(data), true}, err
}

// store replaces a file in one step. Its mode and owner stay, and so does a link to it.
func (h Host) store(path string, c content) error {
	path = h.path(path)
	if !c.exists {
		return os.Remove(path)
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, err := renameio.NewPendingFile(path,
		renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(0o644), renameio.WithExistingPermissions())
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	defer func() { _ = file.Cleanup() }()
	if info, err := os.Stat(path); err == nil {
		owner := info.Sys().(*syscall.Stat_t)
		if err := file.Chown(int(owner.Uid), int(owner.Gid)); err != nil {
			return err
		}
	}
	if _, err := file.WriteString(c.text); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// missingDirs returns the folders that storing a file would make.
func (h Host) missingDirs(path string) (dirs []string) {
	for dir := filepath.Dir(path); dir != "/" && !h.exists(dir); dir = filepath.Dir(dir) {
		dirs = append(dirs, dir)
	}
	return dirs
}
