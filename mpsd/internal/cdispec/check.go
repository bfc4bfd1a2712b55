package cdispec

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/node"
)

const (
	usualLdconfig = "/sbin/ldconfig"
	hookTimeout   = 10 * time.Second
)

var gpuNode = regexp.MustCompile(`^/dev/nvidia\d+$`)

// check says why a container would not start with a spec's edits, or would not get this GPU and a working driver.
func (d *Dir) check(install driver.Install, g node.GPU, common, device specs.ContainerEdits) error {
	return cmp.Or(
		checkMounts(slices.Concat(common.Mounts, device.Mounts), install.Library(driver.CUDA)),
		checkDevices(slices.Concat(common.DeviceNodes, device.DeviceNodes), g.Minor),
		checkEnv(slices.Concat(common.Env, device.Env)),
		d.hooks.check(slices.Concat(common.Hooks, device.Hooks)),
	)
}

// checkMounts wants the CUDA library of the driver that is in use: an old version's files may still be there.
func checkMounts(mounts []*specs.Mount, cuda string) error {
	inUse, _ := os.Stat(cuda)
	hasCUDA := false
	for _, mount := range mounts {
		if !filepath.IsAbs(mount.HostPath) { // Such as a tmpfs.
			continue
		}
		info, err := os.Stat(mount.HostPath)
		if err != nil {
			return fmt.Errorf("it mounts %s, which is missing", mount.HostPath)
		}
		hasCUDA = hasCUDA || os.SameFile(info, inUse) || filepath.Base(mount.HostPath) == filepath.Base(cuda)
	}
	if !hasCUDA {
		return fmt.Errorf("it doesn't mount the driver's %s", cuda)
	}
	return nil
}

// checkDevices also compares numbers, as the kernel may give nvidia-uvm another major at each boot.
func checkDevices(devices []*specs.DeviceNode, minor int) error {
	own := fmt.Sprint("/dev/nvidia", minor)
	for _, device := range devices {
		path := hostPath(device)
		var stat unix.Stat_t
		switch err := unix.Stat(path, &stat); {
		case err != nil || stat.Mode&unix.S_IFMT != unix.S_IFCHR:
			return fmt.Errorf("its device %s is missing", path)
		case device.Major != 0 && stat.Rdev != unix.Mkdev(uint32(device.Major), uint32(device.Minor)):
			return fmt.Errorf("it has %d:%d for %s, which is now %s", device.Major, device.Minor, path, numbers(stat))
		case gpuNode.MatchString(device.Path) && device.Path != own:
			return fmt.Errorf("it gives %s for the GPU that is %s", device.Path, own)
		}
	}
	for _, path := range []string{own, "/dev/nvidiactl", "/dev/" + driver.UVMNode} {
		if !slices.ContainsFunc(devices, func(device *specs.DeviceNode) bool { return device.Path == path }) {
			return fmt.Errorf("it lacks the device %s", path)
		}
	}
	return nil
}

func hostPath(device *specs.DeviceNode) string { return cmp.Or(device.HostPath, device.Path) }

func numbers(stat unix.Stat_t) string {
	return fmt.Sprintf("%d:%d", unix.Major(stat.Rdev), unix.Minor(stat.Rdev))
}

// checkEnv refuses the variables that would undo a grant's, as a spec's win over all others.
func checkEnv(env []string) error {
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		if strings.HasPrefix(name, "CUDA_MPS_") || name == "CUDA_VISIBLE_DEVICES" || name == "NVIDIA_VISIBLE_DEVICES" && value != "void" {
			return fmt.Errorf("it sets %q", variable)
		}
	}
	return nil
}

// checkProgram also fails on a file system that is mounted noexec.
func checkProgram(path string) error {
	if err := unix.Access(path, unix.X_OK); err != nil {
		return fmt.Errorf("%s can't be run: %w", path, err)
	}
	return nil
}

// hookChecker has, for each command that a hook was found to know, the program's file at the time.
type hookChecker map[string]os.FileInfo

func (c hookChecker) check(hooks []*specs.Hook) error {
	for _, hook := range hooks {
		if err := checkProgram(hook.Path); err != nil {
			return fmt.Errorf("its hook %w", err)
		}
		if !slices.Contains([]string{hookProgram, "nvidia-cdi-hook", "nvidia-ctk"}, filepath.Base(hook.Path)) || len(hook.Args) < 2 {
			continue // Another's hook may not take --help.
		}
		if err := cmp.Or(c.checkCommand(hook), checkLdconfig(hook.Args)); err != nil {
			return err
		}
	}
	return nil
}

// checkCommand asks for the help of a hook's command. Toolkits before 1.18 fail on one that they don't know, and Talos 1.12's on all.
func (c hookChecker) checkCommand(hook *specs.Hook) error {
	command := hook.Args[1:]
	if i := slices.IndexFunc(command, func(arg string) bool { return strings.HasPrefix(arg, "-") }); i >= 0 {
		command = command[:i]
	}
	line := hook.Path + " " + strings.Join(command, " ")
	if unchanged(hook.Path, c[line]) {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), hookTimeout)
	defer cancel()
	file, _ := os.Stat(hook.Path)
	cmd := exec.CommandContext(ctx, hook.Path, slices.Concat(command, []string{"--help"})...)
	cmd.Args[0] = hook.Args[0]
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("its hook `%s` fails (%w)", line, err)
	}
	c[line] = file
	return nil
}

func checkLdconfig(args []string) error {
	if !slices.Contains(args, "update-ldcache") {
		return nil
	}
	path := usualLdconfig
	if i := slices.Index(args, "--ldconfig-path"); i >= 0 && i+1 < len(args) {
		path = strings.TrimPrefix(args[i+1], "@")
	}
	if err := checkProgram(path); err != nil {
		return fmt.Errorf("its hook needs ldconfig, and %w", err)
	}
	return nil
}
