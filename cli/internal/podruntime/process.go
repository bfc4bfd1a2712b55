package podruntime

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/cli/internal/hostproc"
	"mpshare.dev/mpshare/internal/proc"
)

// The sections of containerd's config: NRI's, and CRI's in 1.7 and from 2.0.
const (
	NRIPlugin    = "io.containerd.nri.v1.nri"
	OldCRIPlugin = "io.containerd.grpc.v1.cri"
	CRIPlugin    = "io.containerd.cri.v1.runtime"
)

const commandTimeout = 20 * time.Second

// Process is a running containerd. It has only what bears on mpshare, as its config can hold passwords.
type Process struct {
	Containerd
	ID      proc.ID `json:"-"`
	Version string  `json:"version"`
	// Unread says why Settings is empty, if it is.
	Unread   string   `json:"unread,omitempty"`
	Settings Settings `json:"settings"`
	// Listening means that it has NRI's socket open.
	Listening bool `json:"listening"`
}

// Settings are containerd's as its next start would have them: defaults, the file and its imports.
type Settings struct {
	// Imports are, in 1.7, all the files that were read.
	Imports         []string `json:"-"`
	DisabledPlugins []string `json:"disabledPlugins" toml:"disabled_plugins"`
	Plugins         struct {
		NRI    nriSettings `json:"nri" toml:"io.containerd.nri.v1.nri"`
		OldCRI criSettings `json:"cri1,omitzero" toml:"io.containerd.grpc.v1.cri"`
		CRI    criSettings `json:"cri2,omitzero" toml:"io.containerd.cri.v1.runtime"`
	} `json:"plugins"`
}

type nriSettings struct {
	Disable            bool   `json:"disable"`
	DisableConnections bool   `json:"disableConnections" toml:"disable_connections"`
	Socket             string `json:"socket" toml:"socket_path"`
	RequestTimeout     string `json:"requestTimeout" toml:"plugin_request_timeout"`
	Validator          struct {
		Enable      bool `json:"enable"`
		RejectHooks bool `json:"rejectHooks" toml:"reject_oci_hook_adjustment"`
	} `json:"validator" toml:"default_validator"`
}

type criSettings struct {
	// EnableCDI is nil in the versions where CDI is always on.
	EnableCDI *bool    `json:"enableCDI,omitempty" toml:"enable_cdi"`
	SpecDirs  []string `json:"specDirs,omitempty" toml:"cdi_spec_dirs"`
}

// FindProcess returns the containerd that runs pods, or nil. Docker and Talos have another, without CRI.
func FindProcess(ctx context.Context, daemons []proc.Info) (found *Process) {
	for _, daemon := range daemons {
		if daemon.Name != "containerd" || !isPrivileged(daemon.PID) {
			continue
		}
		switch p := inspect(ctx, daemon.ID); {
		case p.Settings.Disables(OldCRIPlugin):
		case p.Distribution != "": // It runs the pods, whatever else the host has.
			return p
		case found == nil:
			found = p
		}
	}
	return found
}

// inspect asks the running program itself, which knows its version's defaults and how imports merge.
func inspect(ctx context.Context, id proc.ID) *Process {
	config := hostproc.Flag(id.PID, "config", "c")
	if config != "" && !filepath.IsAbs(config) {
		dir, _ := os.Readlink(fmt.Sprintf("/proc/%d/cwd", id.PID))
		config = filepath.Join(dir, config)
	}
	exe, root := fmt.Sprintf("/proc/%d/exe", id.PID), hostproc.Root(id.PID)
	p := &Process{Containerd: Identify(root, hostproc.Program(id.PID), config), ID: id}
	// k3s's installer can give the service another name, such as k3s-edge.
	cgroup, _ := proc.Cgroup(id.PID)
	unit, isUnit := strings.CutSuffix(filepath.Base(cgroup), ".service")
	if isUnit && strings.HasPrefix(unit, p.Units[0]+"-") {
		p.Units = []string{unit}
	}

	version, _ := output(ctx, exe, root, "--version")
	if words := bytes.Fields(version); len(words) >= 3 { // containerd MODULE VERSION REVISION
		p.Version = string(words[2])
	}
	dump, err := output(ctx, exe, root, "--config", p.Config, "config", "dump")
	if err == nil {
		err = toml.Unmarshal(dump, &p.Settings)
	}
	if err != nil { // The error is left out, as it can quote a line of the file.
		p.Unread = "`containerd --config " + p.Config + " config dump` fails"
	}
	// Connecting would hold up the plugins that register next.
	sockets, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/unix", id.PID))
	socket := p.Settings.Plugins.NRI.Socket
	p.Listening = socket != "" && bytes.Contains(sockets, []byte(" "+socket+"\n"))
	return p
}

// isPrivileged reports whether a process would gain nothing if we ran its program.
// Root in a container with hostPID can call itself containerd too.
func isPrivileged(pid int) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3, Pid: int32(pid)}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0 && proc.SharesNamespace(pid, "user")
}

// Output runs the program, and returns what it prints.
func (c Containerd) Output(ctx context.Context, args ...string) ([]byte, error) {
	return output(ctx, c.Program, "", args...)
}

func output(ctx context.Context, program, chroot string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Args[0] = "containerd" // k3s is many programs in one.
	if chroot != "" {
		cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Chroot: chroot}
	}
	return cmd.Output()
}

// Disables reports whether disabled_plugins has a plugin, by its full name or its short one.
func (s Settings) Disables(plugin string) bool {
	short := plugin[strings.LastIndexByte(plugin, '.')+1:]
	return slices.Contains(s.DisabledPlugins, plugin) || slices.Contains(s.DisabledPlugins, short)
}
