package driver

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/NVIDIA/nvidia-container-toolkit/pkg/lookup"
	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/problem"
)

var (
	// usualRoots are the host's, the GPU Operator's driver container's, and GKE's.
	usualRoots  = []string{"/", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia"}
	libraryDirs = []string{
		"usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/lib",
		"usr/lib/x86_64-linux-gnu/nvidia/current", "usr/lib/aarch64-linux-gnu/nvidia/current", // Debian
		"usr/local/lib", "usr/local/glibc/lib", "usr/local/glibc/usr/lib", // Talos
		"run/opengl-driver/lib", // NixOS
		"usr/local/nvidia/lib64", "lib64", "lib",
	}
	programDirs = []string{"usr/bin", "usr/sbin", "usr/local/bin", "usr/local/nvidia/bin", "bin", "run/current-system/sw/bin"}
)

// Find looks for a driver under root, or, if that is "auto", under the usual roots.
func Find(root string) (Install, error) {
	roots := []string{root}
	if root == "auto" {
		roots = usualRoots
	}
	module, _ := os.ReadFile("/proc/driver/nvidia/version") // There is none until the module is loaded.
	return find(roots, string(module))
}

// find prefers the libraries whose version is in the kernel module's description, as an upgrade can leave others behind.
func find(roots []string, module string) (Install, error) {
	var installs []Install
	for _, root := range roots {
		installs = append(installs, installsUnder(root)...)
	}
	if len(installs) == 0 {
		return Install{}, problem.DriverMissing.New("no NVIDIA driver: %s is not under %s", NVML, strings.Join(roots, " or "))
	}
	loaded := slices.IndexFunc(installs, func(i Install) bool { return slices.Contains(strings.Fields(module), i.Version()) })
	return installs[max(loaded, 0)], nil
}

// installsUnder looks in the usual folders, and then wherever the dynamic linker's cache says.
func installsUnder(root string) (installs []Install) {
	var links []string
	for _, dir := range libraryDirs {
		links = append(links, filepath.Join(dir, NVML))
	}
	cached, _ := lookup.NewLibraryLocator(lookup.WithRoot(root), lookup.WithLogger(QuietLogger())).Locate(NVML) // It fails if there is none.
	for _, file := range cached {
		links = append(links, filepath.Join(strings.TrimPrefix(filepath.Dir(file), root), NVML))
	}
	for _, link := range links {
		if file, ok := resolve(root, link); ok {
			installs = append(installs, Install{Root: root, LibraryDir: filepath.Dir(file), link: link})
		}
	}
	return installs
}

// QuietLogger is for NVIDIA's container toolkit, which warns of each optional file that a driver lacks.
func QuietLogger() *logrus.Logger {
	quiet := logrus.New()
	quiet.SetOutput(io.Discard)
	return quiet
}
