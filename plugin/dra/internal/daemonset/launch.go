package daemonset

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/configfile"
	"mpshare.dev/mpshare/internal/edits"
)

const (
	configName = "config.yaml"
	// markName is the file which says that those of hostFiles in its folder are the chart's.
	markName = ".mpshare-chart"

	// defaultHostDir is the chart's default. GKE mounts /var noexec, and keeps a node's programs in gkeBinDir.
	defaultHostDir = "/var/lib/mpshare"
	gkeBinDir      = "/home/kubernetes/bin"
	gkeHostDir     = gkeBinDir + "/mpshare"
)

var errNoExec = errors.New("it is mounted noexec")

// hostFiles go into the host directory in this order, so that mpsd never lacks its hooks.
var hostFiles = []string{configName, edits.GateProgram, "mpshare-cdi-hook", "mpshare", "mpsd"}

// ownedFiles add the name that older releases gave the CDI hook. An upgrade leaves that file for their containers.
var ownedFiles = append([]string{"nvidia-cdi-hook"}, hostFiles...)

// Launch copies the image's programs and the config into hostDir, and replaces this process
// with mpsd, on the host. Only there can the MPS daemons that it starts outlive the pod.
func Launch(hostDir, configFile string, mpsdArgs []string) error {
	if _, err := configfile.Load(configFile); err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	sources := map[string]*os.File{}
	for _, name := range hostFiles {
		path := filepath.Join(filepath.Dir(self), name)
		if name == configName {
			path = configFile
		}
		sources[name], err = os.Open(path)
		if err != nil {
			return err
		}
	}
	return onHost(func() error {
		err := install(hostDir, sources)
		if errors.Is(err, errNoExec) && hostDir == defaultHostDir && present(gkeBinDir) {
			hostDir = gkeHostDir
			err = install(hostDir, sources)
		}
		if err != nil {
			return fmt.Errorf("install into the host's %s: %w; "+
				"set the chart's hostDir to a folder of its own that can hold programs", hostDir, err)
		}
		mpsd := filepath.Join(hostDir, "mpsd")
		args := append([]string{mpsd, "-config", filepath.Join(hostDir, configName)}, mpsdArgs...)
		err = unix.Exec(mpsd, args, os.Environ())
		if errors.Is(err, fs.ErrNotExist) {
			return errors.New("mpsd can't start, as the host has no glibc; " +
				"on Talos, add NVIDIA's container toolkit extension, which brings it")
		}
		return fmt.Errorf("start %s on the host: %w", mpsd, err)
	})
}

func install(dir string, sources map[string]*os.File) error {
	if isNoExec(dir) {
		return errNoExec
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := markAsOurs(dir); err != nil {
		return err
	}
	for _, name := range hostFiles {
		if err := replace(filepath.Join(dir, name), sources[name]); err != nil {
			return err
		}
	}
	return nil
}

// isNoExec reports whether dir is on a noexec mount, or would be once it is made.
func isNoExec(dir string) bool {
	var mount unix.Statfs_t
	err := unix.Statfs(dir, &mount)
	if errors.Is(err, fs.ErrNotExist) {
		return isNoExec(filepath.Dir(dir))
	}
	return err == nil && mount.Flags&unix.ST_NOEXEC != 0
}

func present(path ...string) bool {
	_, err := os.Lstat(filepath.Join(path...))
	return err == nil
}

// markAsOurs refuses a folder where the chart would replace or remove another's file, such as the container toolkit's hook.
func markAsOurs(dir string) error {
	if present(dir, markName) {
		return nil
	}
	for _, name := range ownedFiles {
		if present(dir, name) {
			return fmt.Errorf("it has a file %s that is not the chart's", name)
		}
	}
	return renameio.WriteFile(filepath.Join(dir, markName), nil, 0o644, renameio.WithTempDir(dir))
}

// replace is atomic, as runc may be about to run the file.
func replace(path string, source *os.File) error {
	info, err := source.Stat()
	if err != nil {
		return err
	}
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(info.Mode().Perm()))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := io.Copy(file, source); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// removeFromHost waits for mpsd to end, and removes its state and what Launch installed.
func removeFromHost(hostDir, stateDir string) error {
	return onHost(func() error {
		lock, err := os.Open(stateDir)
		if err != nil {
			return err
		}
		defer func() { _ = lock.Close() }()
		if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
			return os.NewSyscallError("flock", err)
		}
		return errors.Join(os.RemoveAll(stateDir), removeInstalled(hostDir), removeInstalled(gkeHostDir))
	})
}

func removeInstalled(dir string) error {
	if !present(dir, markName) {
		return nil
	}
	for _, name := range slices.Concat(ownedFiles, []string{markName}) {
		if err := os.Remove(filepath.Join(dir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	_ = unix.Rmdir(dir) // It stays if it has anyone else's files.
	return nil
}
