package mps

import (
	"os"
	"path/filepath"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fs"
)

// cgroupPath is the daemons' own cgroup. Talos and kubelet kill everything in mpsd's when they stop it.
const cgroupPath = "/mpshare-mps"

var unifiedDir = filepath.Join("/sys/fs/cgroup", cgroupPath)

// v1Manager must not skip the devices hierarchy, as that is where runc looks for what a container has left.
func v1Manager() (*fs.Manager, error) {
	return fs.NewManager(&cgroups.Cgroup{Path: cgroupPath, Resources: &cgroups.Resources{}}, nil)
}

func joinCgroups(pid int) error {
	// The library's manager for v2 would turn on every controller of the root, which is systemd's to do.
	if cgroups.IsCgroup2UnifiedMode() {
		if err := os.MkdirAll(unifiedDir, 0o755); err != nil {
			return err
		}
		return cgroups.WriteCgroupProc(unifiedDir, pid)
	}
	manager, err := v1Manager()
	if err != nil {
		return err
	}
	return manager.Apply(pid)
}

// RemoveCgroups leaves those that still have a process.
func RemoveCgroups() {
	if cgroups.IsCgroup2UnifiedMode() {
		_ = os.Remove(unifiedDir)
	} else if manager, err := v1Manager(); err == nil {
		for _, dir := range manager.GetPaths() {
			_ = os.Remove(dir)
		}
	}
}
