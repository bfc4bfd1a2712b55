// Package driver finds an NVIDIA driver's files: on a plain host, under the GPU Operator's root, or on Talos.
package driver

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/problem"
)

// The names of the driver's files.
const (
	NVML           = "libnvidia-ml.so.1"
	CUDA           = "libcuda.so.1"
	ControlProgram = "nvidia-cuda-mps-control"
	// UVMNode is a device that CUDA needs, and that may not exist until CUDA has first run.
	UVMNode       = "nvidia-uvm"
	ServerProgram = "nvidia-cuda-mps-server"
)

// operatorRoot is where the GPU Operator's driver container shows its files.
const operatorRoot = "/run/nvidia/driver"

var (
	libraryDirs = []string{
		"usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/lib",
		"usr/lib/x86_64-linux-gnu/nvidia/current", "usr/lib/aarch64-linux-gnu/nvidia/current", // Debian
		"usr/local/lib", "usr/local/glibc/lib", "usr/local/glibc/usr/lib", // Talos
		"usr/local/nvidia/lib64", "lib64", "lib",
	}
	programDirs = []string{"usr/bin", "usr/sbin", "usr/local/bin", "usr/local/nvidia/bin", "bin"}
)

// Install is a driver on disk.
type Install struct {
	Root string
	// LibraryDir has NVML.
	LibraryDir string
}

// Find looks for a driver under root, or, if that is "auto", in the usual places.
func Find(root string) (Install, error) {
	roots := []string{root}
	if root == "auto" {
		roots = []string{"/", operatorRoot}
	}
	for _, root := range roots {
		if path := search(root, libraryDirs, NVML); path != "" {
			return Install{Root: root, LibraryDir: filepath.Dir(path)}, nil
		}
	}
	return Install{}, problem.DriverMissing.New("no NVIDIA driver: %s is not under %s", NVML, strings.Join(roots, " or "))
}

// Library returns the path of one of the driver's libraries.
func (i Install) Library(name string) string { return filepath.Join(i.LibraryDir, name) }

// Program returns the path of one of the driver's programs.
func (i Install) Program(name string) (string, error) {
	if path := search(i.Root, programDirs, name); path != "" {
		return path, nil
	}
	return "", problem.MPSProgramMissing.New("%s is not under %s", name, i.Root)
}

// CheckCUDA fails if the driver has no CUDA library, which distributions package apart.
func (i Install) CheckCUDA() error {
	if _, err := os.Stat(i.Library(CUDA)); err != nil {
		return problem.MPSProgramMissing.New("%s is missing", i.Library(CUDA)).WithRemedy("install the driver's CUDA library")
	}
	return nil
}

// OwnLibraries lists NVIDIA's libraries, without the C library and the rest that share their folder.
func (i Install) OwnLibraries() ([]string, error) {
	entries, err := os.ReadDir(i.LibraryDir)
	var paths []string
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, "libcuda") || strings.HasPrefix(name, "libnv") {
			paths = append(paths, i.Library(name))
		}
	}
	return paths, err
}

// DeviceRoot is the root whose /dev has the driver's nodes.
func (i Install) DeviceRoot() string {
	if search(i.Root, []string{"dev"}, UVMNode) != "" {
		return i.Root
	}
	return "/"
}

// ControlNodes lists the device nodes that all GPUs have in common, as far as they exist yet.
func (i Install) ControlNodes() []string {
	return slices.DeleteFunc([]string{"nvidiactl", UVMNode, "nvidia-uvm-tools", "nvidia-modeset"}, func(name string) bool {
		return search(i.DeviceRoot(), []string{"dev"}, name) == ""
	})
}

// CDIHook returns the container toolkit's program that sets up a container's library links.
// It runs on the host, so it is looked for there, in extraDir last.
func CDIHook(extraDir string) (string, bool) {
	dirs := slices.Concat(programDirs, []string{"usr/local/nvidia/toolkit", extraDir})
	for _, name := range []string{"nvidia-cdi-hook", "nvidia-ctk"} {
		if path := search("/", dirs, name); path != "" {
			return path, true
		}
	}
	return "", false
}

func search(root string, dirs []string, name string) string {
	for _, dir := range dirs {
		path := filepath.Join(root, dir, name)
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	return ""
}
