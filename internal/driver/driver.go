// Package driver finds an NVIDIA driver's files, wherever the node keeps them, and the processes that use it.
package driver

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"

	"mpshare.dev/mpshare/internal/problem"
)

// The names of the driver's files.
const (
	NVML           = "libnvidia-ml.so.1"
	CUDA           = "libcuda.so.1"
	ControlProgram = "nvidia-cuda-mps-control"
	ServerProgram  = "nvidia-cuda-mps-server"
	// UVMNode is a device that CUDA needs, and that may not exist until CUDA has first run.
	UVMNode = "nvidia-uvm"
)

// Install is a driver on disk.
type Install struct {
	Root string
	// LibraryDir has NVML's file, and not just a link to it.
	LibraryDir string
	// link is where NVML was found, under Root. An upgrade may point it elsewhere.
	link string
}

// Library returns the path of one of the driver's libraries, with every link followed.
func (i Install) Library(name string) string {
	dirs := slices.Concat([]string{filepath.Dir(i.link), strings.TrimPrefix(i.LibraryDir, i.Root)}, libraryDirs)
	for _, dir := range dirs {
		if path, ok := resolve(i.Root, filepath.Join(dir, name)); ok {
			return path
		}
	}
	return filepath.Join(i.LibraryDir, name)
}

// Version returns the version in the name of NVML's file, or nothing if that file is missing or its name has none.
func (i Install) Version() string {
	version, _ := strings.CutPrefix(filepath.Base(i.Library(NVML)), "libnvidia-ml.so.")
	if !strings.Contains(version, ".") {
		return ""
	}
	return version
}

// Program returns the path of one of the driver's programs.
func (i Install) Program(name string) (string, error) {
	beside := strings.TrimPrefix(filepath.Join(i.LibraryDir, "../bin"), i.Root)
	for _, dir := range append([]string{beside}, programDirs...) {
		// The link's own name is kept where it works, as the daemon finds its server by name.
		if path := filepath.Join(i.Root, dir, name); exists(path) {
			return path, nil
		}
		if path, ok := resolve(i.Root, filepath.Join(dir, name)); ok {
			return path, nil
		}
	}
	return "", problem.MPSProgramMissing.New("%s is not under %s", name, i.Root)
}

// CheckCUDA fails if the driver has no CUDA library, which distributions package apart.
func (i Install) CheckCUDA() error {
	if path := i.Library(CUDA); !exists(path) {
		return problem.MPSProgramMissing.New("%s is missing", path).WithRemedy("install the driver's CUDA library")
	}
	return nil
}

// LibraryDirs returns the folders that have the files of NVML and CUDA.
func (i Install) LibraryDirs() []string {
	return slices.Compact([]string{i.LibraryDir, filepath.Dir(i.Library(CUDA))})
}

// OwnLibraries has the path of each of NVIDIA's libraries by its name, without the C library and the rest that share their folder.
func (i Install) OwnLibraries() (map[string]string, error) {
	paths := map[string]string{}
	for _, dir := range append(i.LibraryDirs(), filepath.Join(i.Root, filepath.Dir(i.link))) {
		entries, err := os.ReadDir(dir)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if name := entry.Name(); paths[name] == "" && (strings.HasPrefix(name, "libcuda") || strings.HasPrefix(name, "libnv")) {
				paths[name] = filepath.Join(dir, name)
			}
		}
	}
	paths[NVML], paths[CUDA] = i.Library(NVML), i.Library(CUDA)
	return paths, nil
}

// DeviceRoot is the root whose /dev has the driver's nodes.
func (i Install) DeviceRoot() string {
	if exists(filepath.Join(i.Root, "dev", UVMNode)) {
		return i.Root
	}
	return "/"
}

// ControlNodes lists the device nodes that all GPUs have in common, as far as they exist yet.
func (i Install) ControlNodes() []string {
	return slices.DeleteFunc([]string{"nvidiactl", UVMNode, "nvidia-uvm-tools", "nvidia-modeset"}, func(name string) bool {
		return !exists(filepath.Join(i.DeviceRoot(), "dev", name))
	})
}

// resolve follows the links of a path under root. An absolute link starts at root, as it does in
// the driver's own container, or else at the host's.
func resolve(root, path string) (string, bool) {
	if resolved, err := securejoin.SecureJoin(root, path); err == nil && exists(resolved) {
		return resolved, true
	}
	resolved, err := filepath.EvalSymlinks(filepath.Join(root, path))
	return resolved, err == nil && exists(filepath.Join(root, path))
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
