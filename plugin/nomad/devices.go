package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/plugins/device"
	"github.com/hashicorp/nomad/plugins/shared/structs"
)

const (
	gib = 1024
	// maxShares is how many shares a GPU takes.
	maxShares = 48
	// envDevices numbers a task's devices within their GPU. The wrapper keeps it in the container's record.
	envDevices = "MPSHARE_GRANTED_NOMAD_DEVICES"
)

func deviceID(uuid, number string) string { return uuid + ":" + number }

func groups(gpus []gpu, inUse map[string]bool) []*device.DeviceGroup {
	var all []*device.DeviceGroup
	for _, g := range gpus {
		if g.Usable < gib {
			continue
		}
		all = append(all, &device.DeviceGroup{
			Vendor: "mpshare", Type: "gib", Name: g.UUID, Devices: devices(g, inUse),
			Attributes: map[string]*structs.Attribute{
				"model":  structs.NewStringAttribute(g.Model),
				"memory": structs.NewIntAttribute(int64(g.Usable), structs.UnitMiB),
				"mig":    structs.NewBoolAttribute(strings.HasPrefix(g.UUID, "MIG-")),
			},
		})
	}
	return all
}

// devices leaves healthy those that tasks hold, which Nomad counts by itself, and as many
// more as mpsd has free. So what pods and other containers hold is not offered.
func devices(g gpu, inUse map[string]bool) []*device.Device {
	free, why := (g.Usable-g.Booked.Memory-g.Foreign)/gib, "in use outside Nomad's count; see `mpshare status`"
	if most := g.gibsWithCompute(); most < free {
		free, why = most, "the GPU has too little compute left for the config's default"
	}
	if g.Booked.Shares >= maxShares {
		free, why = 0, fmt.Sprintf("the GPU has its %d shares", maxShares)
	}
	if !g.Ready {
		free, why = 0, g.Problem
	}
	all := make([]*device.Device, g.Usable/gib)
	for i := range all {
		all[i] = &device.Device{ID: deviceID(g.UUID, strconv.Itoa(i)), Healthy: true}
		switch {
		case inUse[all[i].ID]:
		case free > 0:
			free--
		default:
			all[i].Healthy, all[i].HealthDesc = false, why
		}
	}
	return all
}

// gibsWithCompute is the most GiB that a task can take before the config's default compute no longer fits.
func (g gpu) gibsWithCompute() int {
	left := int(g.settings.ComputeOvercommit*100+1e-9) - g.Booked.Compute // As a float, 1.15 times 100 is just under 115.
	value := strings.ToLower(strings.Trim(g.settings.Defaults.Compute, `"' %`))
	percent, _ := strconv.ParseFloat(value, 64)
	switch {
	case value == "":
	case float64(left) < max(percent, 1):
		return 0
	case value == "proportional": // It rounds down, so anything under the next percent fits.
		return ((left+1)*g.Usable - 1) / 100 / gib
	}
	return g.Usable / gib
}

// requestFor returns the variables that ask the wrapper for these devices' share.
func requestFor(ids []string) (map[string]string, error) {
	if len(ids) == 0 {
		return nil, errors.New("mpshare: invalid-request: the task was given no device; set count to the GiB that it needs")
	}
	first, _, _ := strings.Cut(ids[0], ":")
	var numbers []string
	for _, id := range ids {
		number, ok := strings.CutPrefix(id, first+":")
		if !ok {
			return nil, fmt.Errorf(
				"mpshare: invalid-request: device %q is not a GiB of %s; for several GPUs, set MPSHARE_GPUS in env", id, first)
		}
		numbers = append(numbers, number)
	}
	return map[string]string{
		"MPSHARE_MEMORY": fmt.Sprintf("%dGi", len(ids)), "MPSHARE_UUID": first, envDevices: strings.Join(numbers, ","),
	}, nil
}
