package cdispec

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
)

const (
	ownKind       = vendor + "/gpu"
	ownFile       = "mpshare-gpu.json"
	talosLdconfig = "/usr/local/glibc/sbin/ldconfig"
	// noticeDelay is how long a runtime may take to notice a new spec.
	noticeDelay = 100 * time.Millisecond
	// retryInterval spaces out attempts at a spec, which take a search of the driver's files.
	retryInterval = 5 * time.Second
)

// ownSpec is the outcome of the last attempt at mpsd's own spec.
type ownSpec struct {
	spec *specs.Spec
	// file is the spec as it was written, and controlNodes are those that the host had then.
	file         os.FileInfo
	controlNodes []string

	failure  *problem.Problem
	failedAt time.Time
}

// ensureOwn makes mpsd's own spec, unless the one that it made still fits the host. It returns why there is none.
func (d *Dir) ensureOwn(library *gpu.Library, gpus []node.GPU) *problem.Problem {
	install, path := library.Install, filepath.Join(d.path, ownFile)
	nodes := install.ControlNodes()
	if !slices.Contains(nodes, driver.UVMNode) {
		return problem.CDISpecMissing.New("it has no CDI spec, and mpsd can't make one until /dev/%s exists", driver.UVMNode).
			WithRemedy("if this lasts, run `nvidia-modprobe -u -c=0`")
	}
	if err := checkProgram(d.hook); err != nil {
		return problem.CDISpecMissing.New("it has no CDI spec, and mpsd can't make one (%v)", err).
			WithRemedy("install %s beside mpsd, or run `nvidia-ctk cdi generate --output=%s/nvidia.yaml`", hookProgram, d.path)
	}
	if unchanged(path, d.own.file) && slices.Equal(nodes, d.own.controlNodes) && d.checkOwn(install, gpus, d.own.spec) == nil {
		return nil
	}
	if time.Since(d.own.failedAt) < retryInterval {
		return d.own.failure
	}
	spec, err := gpu.Call(library, func(api nvml.Interface) (*specs.Spec, error) { return d.generate(api, install, gpus) })
	if err == nil {
		err = d.checkOwn(install, gpus, spec)
	}
	if err == nil {
		err = d.write(spec, ownFile)
	}
	if err != nil {
		failure := problem.CDISpecMissing.New("it has no CDI spec, and mpsd can't make one (%v)", err)
		d.own = ownSpec{failure: failure, failedAt: time.Now()}
		return failure
	}
	file, _ := os.Stat(path) // If it has gone already, it is written again.
	d.own = ownSpec{spec: spec, file: file, controlNodes: nodes}
	linkDevices(spec.ContainerEdits)
	for _, device := range spec.Devices {
		linkDevices(device.ContainerEdits)
	}
	time.Sleep(noticeDelay)
	return nil
}

func unchanged(path string, before os.FileInfo) bool {
	now, err := os.Stat(path)
	return err == nil && before != nil && os.SameFile(now, before) && now.ModTime().Equal(before.ModTime())
}

func (d *Dir) checkOwn(install driver.Install, gpus []node.GPU, spec *specs.Spec) error {
	for _, g := range gpus {
		i := slices.IndexFunc(spec.Devices, func(device specs.Device) bool { return device.Name == g.UUID })
		if i < 0 {
			return fmt.Errorf("it lacks %s", g.UUID)
		}
		if err := d.check(install, g, spec.ContainerEdits, spec.Devices[i].ContainerEdits); err != nil {
			return err
		}
	}
	return nil
}

func (d *Dir) generate(api nvml.Interface, install driver.Install, gpus []node.GPU) (*specs.Spec, error) {
	namer, err := nvcdi.NewDeviceNamer(nvcdi.DeviceNameStrategyUUID)
	// The generator follows every link, and then cuts the root off the result.
	root, badRoot := filepath.EvalSymlinks(install.Root)
	if err := errors.Join(err, badRoot); err != nil {
		return nil, err
	}
	generator, err := nvcdi.New(
		nvcdi.WithMode(nvcdi.ModeNvml), nvcdi.WithNvmlLib(api), nvcdi.WithLogger(driver.QuietLogger()),
		nvcdi.WithVendor(vendor), nvcdi.WithClass("gpu"), nvcdi.WithDeviceNamers(namer),
		nvcdi.WithDriverRoot(root), nvcdi.WithDevRoot(install.DeviceRoot()),
		nvcdi.WithLibrarySearchPaths(install.LibraryDirs()), nvcdi.WithNVIDIACDIHookPath(d.hook),
		nvcdi.WithLdconfigPath(findLdconfig()), nvcdi.WithFeatureFlags(nvcdi.FeatureDisableNvsandboxUtils),
		// That hook would set the driver's limits, as root, from a tenant's variables.
		nvcdi.WithDisabledHooks("apply-cuda-memory-limits"),
	)
	if err != nil {
		return nil, err
	}
	var uuids []string
	for _, g := range gpus {
		uuids = append(uuids, g.UUID)
	}
	spec, err := generator.GetSpec(uuids...)
	if err != nil {
		return nil, err
	}
	// Another MPS daemon's pipe directory would take a process that drops its variables out of its share.
	raw := spec.Raw()
	raw.ContainerEdits.Mounts = slices.DeleteFunc(raw.ContainerEdits.Mounts, func(m *specs.Mount) bool {
		return m.ContainerPath == "/tmp/nvidia-mps"
	})
	return raw, nil
}

// findLdconfig returns the host's ldconfig, which the hook runs to make a container's library links.
func findLdconfig() string {
	for _, path := range []string{talosLdconfig, usualLdconfig, "/usr/sbin/ldconfig", "/run/current-system/sw/bin/ldconfig"} {
		if checkProgram(path) == nil {
			return path
		}
	}
	return ""
}

// RemoveOwn removes the spec that Names made, whose paths a new driver would not have.
func (d *Dir) RemoveOwn() error { return d.cache.RemoveSpec(ownFile) }
