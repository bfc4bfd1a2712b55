package setup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// checkLoads has containerd's own `config dump` read the files as they are going to be.
// It reads copies, so a failure leaves nothing to put back, and k0s, which watches its files, never sees one.
func (c *containerdConfig) checkLoads(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "mpshare-setup")
	if err != nil {
		return fmt.Errorf("check the config: %w", err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	copies := Host{Root: dir}
	for _, f := range c.files {
		text := f.text
		for _, pattern := range f.settings.list("imports") {
			if filepath.IsAbs(pattern) {
				text = strings.NewReplacer(`"`+pattern+`"`, quoted(dir+pattern), `'`+pattern+`'`, quoted(dir+pattern)).Replace(text)
			}
		}
		if err := copies.store(f.path, content{text, true}); err != nil {
			return fmt.Errorf("check the config: %w", err)
		}
	}
	dump := func() error {
		_, err := c.runtime.Output(ctx, "--config", copies.path(c.files[0].path), "config", "dump")
		return err
	}
	err = dump()
	exit, ok := errors.AsType[*exec.ExitError](err)
	if !ok {
		return err
	}
	// containerd often names no file, or the wrong one. The last file that has to be emptied is at fault.
	culprit := c.files[0]
	for _, f := range slices.Backward(c.files[1:]) {
		_ = os.Truncate(copies.path(f.path), 0)
		if dump() == nil {
			culprit = f
			break
		}
	}
	stderr := strings.TrimSpace(strings.ReplaceAll(string(exit.Stderr), dir, ""))
	return fmt.Errorf("it would not start with %s, so nothing was restarted; correct that file first. `config dump` says: %q",
		culprit.path, stderr[strings.LastIndexByte(stderr, '\n')+1:])
}
