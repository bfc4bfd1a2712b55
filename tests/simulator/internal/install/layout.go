package install

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

const gkeRoot = "/home/kubernetes/bin/nvidia"

// layout says where a kind of node keeps the driver. Folders are under its root.
type layout struct {
	root, lib, bin, firmware, cdi string
	// toolkit has the container toolkit, if that is not in bin. It is on the host, not under root.
	toolkit string
	// links are folders with links to the libraries. The first's lead to lib, and each other's to the one before.
	links []string
}

func layoutNamed(name string) (layout, error) {
	lib := "/usr/lib/x86_64-linux-gnu"
	if runtime.GOARCH == "arm64" {
		lib = "/usr/lib/aarch64-linux-gnu"
	}
	// Only /usr is thrown away, so /lib is reached through it.
	firmware := "/usr" + wire.FirmwareDir
	layouts := map[string]layout{
		"host":       {"/", lib, "/usr/bin", firmware, cdiNVIDIA, "", nil},
		"linked":     {"/", "/usr/local/nvidia/lib64", "/usr/local/nvidia/bin", firmware, cdiNone, "", []string{"/usr/lib"}},
		"debian":     {"/", lib + "/nvidia/current", "/usr/bin", firmware, cdiNone, "", []string{"/etc/alternatives", lib}},
		"custom":     {"/", "/usr/local/gpu/lib", "/usr/local/gpu/bin", firmware, cdiNone, "", nil},
		"operator":   {"/run/nvidia/driver", lib, "/usr/bin", wire.FirmwareDir, cdiPrivate, "/usr/local/nvidia/toolkit", nil},
		"gke":        {gkeRoot, "/lib64", "/bin", wire.FirmwareDir, cdiNone, gkeRoot + "/toolkit", nil},
		"talos":      {"/", "/usr/local/lib", "/usr/local/bin", firmware, cdiNVIDIA, "", nil},
		"talos-1.12": {"/", "/usr/local/glibc/lib", "/usr/local/bin", firmware, cdiNone, "", nil},
	}
	if l, ok := layouts[name]; ok {
		return l, nil
	}
	return layout{}, fmt.Errorf("no layout is named %q; there are %s", name, strings.Join(slices.Sorted(maps.Keys(layouts)), ", "))
}

// coverHome keeps what is written under /home from reaching the machine. An overlay leaves a checkout there in sight.
func coverHome() error {
	const upper, work = wire.StateDir + "/home/upper", wire.StateDir + "/home/work"
	if _, err := os.Stat(work + "/work"); err == nil { // The kernel made it, for an earlier installation.
		return nil
	}
	if err := errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755)); err != nil {
		return err
	}
	return unix.Mount("overlay", "/home", "overlay", 0, "lowerdir=/home,upperdir="+upper+",workdir="+work)
}
