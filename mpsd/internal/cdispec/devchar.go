package cdispec

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	specs "tags.cncf.io/container-device-interface/specs-go"
)

// linkDevices gives device nodes the links in /dev/char that udev makes for other drivers' nodes.
// Before version 240, systemd takes a device that has none from running containers at each daemon-reload.
func linkDevices(all ...specs.ContainerEdits) {
	for _, edits := range all {
		for _, device := range edits.DeviceNodes {
			var stat unix.Stat_t
			if unix.Stat(hostPath(device), &stat) == nil {
				// It fails where the link is there already, and on a host without udev, which has no such folder.
				_ = os.Symlink(hostPath(device), filepath.Join("/dev/char", numbers(stat)))
			}
		}
	}
}
