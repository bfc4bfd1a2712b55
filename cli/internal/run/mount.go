package run

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/edits"
)

// mountGrant makes the grant's mounts in the keeper's namespace, which the host's later mounts still reach.
func mountGrant(mounts []*cdi.Mount) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("keep the share's mounts from the host: %w", err)
	}
	const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	err := os.MkdirAll(edits.PipeRoot, 0o755)
	if err == nil {
		err = unix.Mount("mpshare", edits.PipeRoot, "tmpfs", restricted, "mode=755")
	}
	if err != nil {
		return fmt.Errorf("mount %s: %w", edits.PipeRoot, err)
	}
	for _, m := range mounts {
		flags := uintptr(unix.MS_REMOUNT | unix.MS_BIND | restricted)
		if slices.Contains(m.Options, "ro") {
			flags |= unix.MS_RDONLY
		}
		if filepath.Dir(m.ContainerPath) == edits.PipeRoot {
			err = os.Mkdir(m.ContainerPath, 0o755)
		} else if m.ContainerPath == edits.DefaultPipePath {
			err = makeDefaultPipeDir()
		}
		if err == nil {
			err = unix.Mount(m.HostPath, m.ContainerPath, "", unix.MS_BIND, "")
		}
		if err == nil {
			err = unix.Mount("", m.ContainerPath, "", flags, "")
		}
		if err != nil {
			return fmt.Errorf("mount %s at %s: %w", m.HostPath, m.ContainerPath, err)
		}
	}
	return nil
}

// makeDefaultPipeDir makes the mount point in the host's /tmp, where any user may have put a link to mount over something else.
func makeDefaultPipeDir() error {
	if err := os.Mkdir(edits.DefaultPipePath, 0o755); err == nil {
		return os.Chmod(edits.DefaultPipePath, 0o777|fs.ModeSticky) // It stays, and must not keep a user's own MPS from starting.
	} else if !errors.Is(err, fs.ErrExist) {
		return err
	}
	info, err := os.Lstat(edits.DefaultPipePath)
	if err == nil && (!info.IsDir() || info.Sys().(*syscall.Stat_t).Uid != 0) {
		return errors.New("it is not a folder of root's; remove it")
	}
	return err
}
