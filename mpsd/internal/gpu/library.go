// Package gpu is mpsd's whole use of NVML: which GPUs there are, what runs on
// them, their compute modes and their errors. It decides nothing.
package gpu

import (
	"fmt"
	"os"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/problem"
)

// Library is NVML, loaded. Once a process has called it, the dynamic linker
// never unloads it: only a new process can let go of a driver or use another.
type Library struct {
	Install driver.Install
	nvml    nvml.Interface
	// file and version are NVML's when it was loaded.
	file    os.FileInfo
	version string

	// mu guards the rest.
	mu      sync.Mutex
	started bool
	handles map[string]nvml.Device
	events  nvml.EventSet
	watched map[string]bool
	// instances has the MIG devices of each GPU instance.
	instances map[instance][]string
}

// Load chooses the driver for this process.
func Load(install driver.Install) (*Library, error) {
	return New(install, nvml.New(nvml.WithLibraryPath(install.Library(driver.NVML))))
}

// New returns the library that api calls.
func New(install driver.Install, api nvml.Interface) (*Library, error) {
	file, err := os.Stat(install.Library(driver.NVML))
	if err != nil {
		return nil, err
	}
	return &Library{
		Install: install, nvml: api, file: file, version: install.Version(),
		handles: map[string]nvml.Device{}, watched: map[string]bool{}, instances: map[instance][]string{},
	}, nil
}

// FileChanged reports whether the library on disk is no longer the file that was loaded.
func (l *Library) FileChanged() bool {
	file, err := os.Stat(l.Install.Library(driver.NVML))
	return err != nil || !os.SameFile(file, l.file) || !file.ModTime().Equal(l.file.ModTime())
}

// VersionChanged reports whether the library on disk is missing, or of another version. A restart of the
// GPU Operator's driver pod brings new files of the same version, which serve as well as the old.
func (l *Library) VersionChanged() bool {
	if l.version == "" {
		return l.FileChanged()
	}
	return l.Install.Version() != l.version
}

// NVML returns the library itself, for NVIDIA's CDI generator.
func (l *Library) NVML() nvml.Interface { return l.nvml }

func (l *Library) startLocked() error {
	if l.started {
		return nil
	}
	switch ret := l.nvml.Init(); ret {
	case nvml.SUCCESS:
		l.started = true
		return nil
	case nvml.ERROR_DRIVER_NOT_LOADED:
		return problem.DriverNotLoaded.New("the NVIDIA kernel driver is not loaded")
	case nvml.ERROR_LIB_RM_VERSION_MISMATCH:
		return problem.DriverMismatch.New("the NVIDIA libraries and kernel driver have different versions")
	case nvml.ERROR_LIBRARY_NOT_FOUND:
		return problem.DriverError.New("%s can't be loaded", l.Install.Library(driver.NVML)).
			WithRemedy("check that it is whole, and made for this machine")
	default:
		return fmt.Errorf("start NVML: %w", ret)
	}
}

func (l *Library) handle(uuid string) (nvml.Device, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if handle, ok := l.handles[uuid]; ok {
		return handle, nil
	}
	return nil, fmt.Errorf("the node has no %s", uuid)
}

// Mode is a compute mode, as NVML numbers it.
type Mode int

// Exclusive is EXCLUSIVE_PROCESS: while MPS's server holds such a GPU, CUDA can't bypass it.
const Exclusive = Mode(nvml.COMPUTEMODE_EXCLUSIVE_PROCESS)

// Mode returns a GPU's compute mode.
func (l *Library) Mode(uuid string) (Mode, error) {
	handle, err := l.handle(uuid)
	if err != nil {
		return 0, err
	}
	mode, ret := handle.GetComputeMode()
	return Mode(mode), check(ret)
}

// SetMode sets a GPU's compute mode.
func (l *Library) SetMode(uuid string, mode Mode) error {
	handle, err := l.handle(uuid)
	if err != nil {
		return err
	}
	return check(handle.SetComputeMode(nvml.ComputeMode(mode)))
}

func check(ret nvml.Return) error {
	if ret == nvml.SUCCESS {
		return nil
	}
	return ret
}
