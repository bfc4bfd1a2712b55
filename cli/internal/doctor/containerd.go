package doctor

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/cli/internal/setup"
	"mpshare.dev/mpshare/internal/proc"
)

const dumpTimeout = 20 * time.Second

// containerd is a running one. It has only what bears on mpshare, as its config can hold passwords.
type containerd struct {
	Version string `json:"version"`
	Config  string `json:"config"`
	// Unread says why Settings is empty, if it is.
	Unread   string   `json:"unread,omitempty"`
	Settings settings `json:"settings"`
	// Listening means that it has NRI's socket open.
	Listening bool `json:"listening"`

	flavour flavour
}

// settings are containerd's as its next start would have them: defaults, the file and its imports.
type settings struct {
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

// flavour is a way of shipping containerd, known by a part of its program's or config's path.
type flavour struct {
	mark, config string
	// edit says where a setting goes so that it lasts. Its %s is the config.
	edit string
}

const rancherTemplate = "in the template beside %s, as that file is rewritten at each start, and restart "

var flavours = []flavour{
	{"/rancher/k3s/", "/var/lib/rancher/k3s/agent/etc/containerd/config.toml", rancherTemplate + "k3s"},
	{"/rancher/rke2/", "/var/lib/rancher/rke2/agent/etc/containerd/config.toml", rancherTemplate + "RKE2"},
	{"/microk8s/", "/var/snap/microk8s/current/args/containerd.toml", "in containerd-template.toml beside %s, and restart MicroK8s"},
	{"/etc/cri/", "/etc/cri/containerd.toml", "in /etc/cri/conf.d/20-customization.part of the machine config, which %s imports"},
	{"", "/etc/containerd/config.toml", "in %s or a file that it imports, and restart containerd"},
}

func flavourOf(program, config string) flavour {
	return flavours[slices.IndexFunc(flavours, func(f flavour) bool { return strings.Contains(program+" "+config, f.mark) })]
}

// findContainerd returns the containerd that runs pods, or nil. Docker and Talos have another, without CRI.
func (f *facts) findContainerd(ctx context.Context) (best *containerd) {
	rank := func(c *containerd) int {
		switch {
		case c == nil || c.Settings.disables(setup.OldCRIPlugin):
			return 0
		case c.flavour.mark == "":
			return 1
		}
		return 2 // A distribution's own runs the pods, whatever else the host has.
	}
	for _, p := range f.named("containerd") {
		if !hasFullPower(p.PID) {
			continue
		}
		if c := inspectContainerd(ctx, p.PID); rank(c) > rank(best) {
			best = c
		}
	}
	return best
}

// inspectContainerd asks the running program itself, which knows its version's defaults and how imports merge.
func inspectContainerd(ctx context.Context, pid int) *containerd {
	config := flagOf(pid, "config", "c")
	c := &containerd{flavour: flavourOf(programOf(pid), config)}
	c.Config = cmp.Or(config, c.flavour.config)
	if words, _ := runAs(ctx, pid, "--version"); len(bytes.Fields(words)) >= 3 { // containerd MODULE VERSION REVISION
		c.Version = string(bytes.Fields(words)[2])
	}
	args := []string{"config", "dump"}
	if config != "" || c.flavour.mark != "" { // The default file need not exist.
		args = append([]string{"--config", c.Config}, args...)
	}
	dump, err := runAs(ctx, pid, args...)
	if err == nil {
		err = toml.Unmarshal(dump, &c.Settings)
	}
	if err != nil { // The error is left out, as it can quote a line of the file.
		c.Unread = "`containerd " + strings.Join(args, " ") + "` fails"
	}
	// Connecting would hold up the plugins that register next.
	sockets, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/unix", pid))
	c.Listening = c.Settings.Plugins.NRI.Socket != "" && bytes.Contains(sockets, []byte(" "+c.Settings.Plugins.NRI.Socket+"\n"))
	return c
}

// hasFullPower reports whether a process would gain nothing if doctor ran its program.
// Root in a container with hostPID can call itself containerd too.
func hasFullPower(pid int) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3, Pid: int32(pid)}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0 && proc.SharesNamespace(pid, "user")
}

// runAs runs a process's program, among the files that the process sees.
func runAs(ctx context.Context, pid int, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, dumpTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, fmt.Sprintf("/proc/%d/exe", pid), args...)
	cmd.Args[0] = "containerd" // k3s is many programs in one.
	cmd.Dir, cmd.SysProcAttr = fmt.Sprintf("/proc/%d/cwd", pid), &syscall.SysProcAttr{Chroot: rootOf(pid)}
	return cmd.Output()
}

func (s settings) disables(section string) bool {
	short := section[strings.LastIndexByte(section, '.')+1:]
	return slices.Contains(s.DisabledPlugins, section) || slices.Contains(s.DisabledPlugins, short)
}
