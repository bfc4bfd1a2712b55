// Package install lays the simulated driver out as NVIDIA's installers do, and
// starts its kernel module. It writes only where nothing outlasts the node.
package install

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/nodefile"
	"mpshare.dev/mpshare/tests/simulator/internal/kernel"
	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

// Target is where the driver is, and whether to unload one that is in use.
type Target struct {
	Root  string
	Force bool
}

// Options are the flags of gpusim install.
type Options struct {
	Target
	NodeFile, Layout, CDI, RealMPS string
}

// driver is an installation in progress.
type driver struct {
	tree
	layout
	version string
	gpus    kernel.Hardware
	// sources has the file to copy for each library and program, by its name.
	sources map[string]string
}

var (
	libraries = []string{"libnvidia-ml.so", "libcuda.so"}
	programs  = []string{"nvidia-cuda-mps-control", "nvidia-cuda-mps-server"}
)

const cdiHook = "nvidia-cdi-hook"

// Install replaces any driver that is there. Bad options leave that one as it was.
func Install(o Options) error {
	n, err := nodefile.Load(o.NodeFile)
	if err != nil {
		return err
	}
	d := &driver{tree: tree{top: o.Root}, version: string(n.Driver), gpus: kernel.NewHardware(n.GPUs).GPUs()}
	if d.layout, err = layoutNamed(o.Layout); err != nil {
		return err
	}
	if o.CDI != "" {
		d.cdi = o.CDI
	}
	if !slices.Contains([]string{cdiNVIDIA, cdiPrivate, cdiNone}, d.cdi) {
		return fmt.Errorf("--cdi is %q; it can be nvidia, private or none", d.cdi)
	}
	if d.sources, err = findSources(o.RealMPS); err != nil {
		return err
	}
	if err := Uninstall(o.Target); err != nil {
		return err
	}
	if d.root == gkeRoot && isSystemRoot(o.Root) {
		if err := coverHome(); err != nil {
			return fmt.Errorf("mount an overlay on /home: %w", err)
		}
	}
	unix.Umask(0)
	// The module comes first and NVML last, so that whoever finds NVML finds the rest.
	for _, step := range []func() error{
		func() error { return startKernel(d.path(wire.KernelSocket), n) },
		d.writeDeviceNodes, d.writeProc, d.writeSpecs, d.writePrograms, d.writeLibraries,
	} {
		if err := step(); err != nil {
			return errors.Join(err, d.saveManifest())
		}
	}
	return d.saveManifest()
}

// Uninstall unloads the kernel module and removes the driver's files, if there are any.
func Uninstall(t Target) error {
	if err := checkDisposable(t.Root); err != nil {
		return err
	}
	installed := tree{top: t.Root}
	if err := stopKernel(installed.path(wire.KernelSocket), t.Force); err != nil {
		return err
	}
	return installed.removeManifest()
}

func findSources(realMPS string) (map[string]string, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	built := filepath.Join(filepath.Dir(self), "simulator")
	lib, bin, remedy := built, built, "make simulator"
	if realMPS != "" {
		lib, bin, remedy = filepath.Join(realMPS, "lib"), filepath.Join(realMPS, "bin"), "make simulator tools"
	}
	sources := map[string]string{
		libraries[0]: filepath.Join(built, libraries[0]+".1"),
		libraries[1]: filepath.Join(lib, libraries[1]+".1"),
		programs[0]:  filepath.Join(bin, programs[0]),
		programs[1]:  filepath.Join(bin, programs[1]),
	}
	for _, path := range sources {
		if _, err := os.Stat(path); err != nil {
			return nil, fmt.Errorf("%w; run %s", err, remedy)
		}
	}
	// PATH may lead to the copy that is about to be uninstalled.
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if hook, err := filepath.EvalSymlinks(filepath.Join(dir, cdiHook)); err == nil && !(&tree{top: "/"}).installed(hook) {
			sources[cdiHook] = hook
			break
		}
	}
	return sources, nil
}

func (d *driver) library(name string) string { return filepath.Join(d.lib, name+"."+d.version) }

func (d *driver) writeLibraries() error {
	err := d.symlink(wire.KernelSocket, filepath.Join(d.root, d.firmware, d.version, wire.FirmwareName))
	for _, name := range slices.Backward(libraries) {
		err = errors.Join(err,
			d.copy(d.sources[name], filepath.Join(d.root, d.library(name))),
			d.symlink(name+"."+d.version, filepath.Join(d.root, d.lib, name+".1")),
			d.symlink(name+".1", filepath.Join(d.root, d.lib, name)),
			d.linkLibrary(name+".1"))
	}
	return err
}

// linkLibrary makes the chain of links by which a layout shows a library in another folder.
func (d *driver) linkLibrary(name string) (err error) {
	target := filepath.Join(d.lib, name)
	for _, dir := range d.links {
		link := filepath.Join(dir, name)
		err, target = errors.Join(err, d.symlink(target, link)), link
	}
	return err
}

func (d *driver) writePrograms() error {
	var err error
	if hook, ok := d.sources[cdiHook]; ok {
		err = d.copy(hook, filepath.Join(cmp.Or(d.toolkit, d.bin), cdiHook))
	}
	for _, name := range programs {
		err = errors.Join(err, d.copy(d.sources[name], filepath.Join(d.root, d.bin, name)))
	}
	return err
}

func (d *driver) gpuNodes() []kernel.DeviceNode {
	var nodes []kernel.DeviceNode
	for _, gpu := range d.gpus {
		for _, n := range gpu.Nodes() {
			if !slices.Contains(nodes, n) {
				nodes = append(nodes, n)
			}
		}
	}
	return nodes
}

func (d *driver) writeDeviceNodes() error {
	var err error
	for _, root := range slices.Compact([]string{"/", d.root}) {
		for _, n := range append(kernel.ControlNodes(), d.gpuNodes()...) {
			mode := uint32(unix.S_IFCHR | 0o666)
			if n.Capability != "" {
				mode &^= 0o222
			}
			err = errors.Join(err, d.create(filepath.Join(root, n.Path), func(path string) error {
				return unix.Mknod(path, mode, int(unix.Mkdev(n.Major, n.Minor)))
			}))
		}
	}
	return err
}

func (d *driver) writeProc() error {
	if isSystemRoot(d.top) {
		if err := coverProcDriver(); err != nil {
			return fmt.Errorf("mount /proc/driver: %w", err)
		}
	}
	var minors strings.Builder
	minors.WriteString("config 1\nmonitor 2\n")
	for _, n := range d.gpuNodes() {
		if n.Capability != "" {
			fmt.Fprintf(&minors, "%s %d\n", n.Capability, n.Minor)
		}
	}
	return errors.Join(
		d.write("/proc/driver/nvidia/version",
			fmt.Appendf(nil, "NVRM version: NVIDIA UNIX x86_64 Kernel Module  %s  (simulated)\n", d.version), 0o444),
		d.write("/proc/driver/nvidia-caps/mig-minors", []byte(minors.String()), 0o444))
}

// coverProcDriver makes /proc/driver writable. Linux lets a user namespace mount
// proc only while some proc is wholly visible, so it mounts a spare one first.
func coverProcDriver() error {
	const spare = wire.StateDir + "/proc"
	var info unix.Statfs_t
	if err := unix.Statfs("/proc/driver", &info); err != nil || info.Type == unix.TMPFS_MAGIC {
		return err
	}
	if err := os.Mkdir(spare, 0o555); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := unix.Mount("proc", spare, "proc", 0, ""); err != nil {
		return err
	}
	return unix.Mount("tmpfs", "/proc/driver", "tmpfs", 0, "mode=755")
}
