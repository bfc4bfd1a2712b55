package kernel

import (
	"fmt"
	"slices"
	"strings"

	"mpshare.dev/mpshare/tests/simulator"
	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

func (k *kernel) status(*session, wire.Words) (wire.Words, *wire.Error) {
	status := simulator.Status{
		Driver:       string(k.driver),
		Holders:      k.holders(),
		ServerFaults: k.serverFaults,
		Faults:       append([]simulator.Fault{}, k.faults...),
	}
	for _, d := range k.hardware.GPUs() {
		gpu := simulator.GPU{
			UUID: d.UUID, ComputeMode: modeNames[d.mode], UsedMiB: int64(k.used(d) / mib), Processes: []simulator.Process{},
		}
		for _, c := range k.contextsOn(d) {
			process := simulator.Process{PID: c.owner.PID, Type: c.owner.role, MemoryMiB: int64(c.footprint() / mib), Dead: c.owner.gone}
			if c.owner.server != nil {
				process.Server = c.owner.server.PID
			}
			gpu.Processes = append(gpu.Processes, process)
		}
		status.GPUs = append(status.GPUs, gpu)
	}
	return wire.Words{wire.JSON(status)}, nil
}

func (k *kernel) holders() []simulator.Holder {
	holders := []simulator.Holder{}
	for _, s := range k.sessions {
		holder := simulator.Holder{PID: s.PID, UID: s.UID, Command: s.command, Through: s.role}
		if s.role != "" && !slices.Contains(holders, holder) {
			holders = append(holders, holder)
		}
	}
	return holders
}

// unload ends the process, so its caller may get no reply.
func (k *kernel) unload(_ *session, args wire.Words) (wire.Words, *wire.Error) {
	var names []string
	for _, holder := range k.holders() {
		names = append(names, fmt.Sprintf("%q (pid %d)", holder.Command, holder.PID))
	}
	if len(names) > 0 && args.At(0) != "true" {
		return nil, wire.Errorf(refused, "the driver is in use by %s; end them or pass --force", strings.Join(names, ", "))
	}
	_ = k.listener.Close()
	return nil, nil
}
