package run

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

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
		// Its mount point would be on the host, from where NVIDIA's CDI spec would mount it into every GPU container.
		if m.ContainerPath == edits.DefaultPipePath {
			continue
		}
		flags := uintptr(unix.MS_REMOUNT | unix.MS_BIND | restricted)
		if slices.Contains(m.Options, "ro") {
			flags |= unix.MS_RDONLY
		}
		if filepath.Dir(m.ContainerPath) == edits.PipeRoot {
			err = os.Mkdir(m.ContainerPath, 0o755)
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
