package driver

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// devicePluginDir is where device plugins listen for kubelet.
const devicePluginDir = "/var/lib/kubelet/device-plugins"

// DevicePlugin reports whether NVIDIA's device plugin, a fork of it or GKE's is registered on the node, and the file that shows it.
func DevicePlugin(ctx context.Context) (evidence string, found bool) {
	sockets, _ := filepath.Glob(devicePluginDir + "/nvidia*.sock") // The pattern is well formed.
	for _, socket := range sockets {
		// A plugin that was killed leaves its socket behind.
		if conn, err := (&net.Dialer{Timeout: time.Second}).DialContext(ctx, "unix", socket); err == nil {
			_ = conn.Close()
			return socket, true
		}
	}
	// The socket is away during an upgrade or a boot. kubelet remembers a plugin until it has been gone for 5 minutes.
	const checkpoint = devicePluginDir + "/kubelet_internal_checkpoint"
	var state struct {
		Data struct{ RegisteredDevices map[string]json.RawMessage }
	}
	if data, err := os.ReadFile(checkpoint); err == nil && json.Unmarshal(data, &state) == nil {
		for resource := range state.Data.RegisteredDevices {
			if strings.HasPrefix(resource, "nvidia.com/gpu") || strings.HasPrefix(resource, "nvidia.com/mig-") {
				return checkpoint, true
			}
		}
	}
	return "", false
}
