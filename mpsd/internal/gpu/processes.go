package gpu

import (
	"math"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"mpshare.dev/mpshare/internal/size"
)

// Process is one process's use of one GPU.
type Process struct {
	PID    int
	Memory size.MiB
	// Unknown means that NVML has no figure for Memory.
	Unknown bool
	// Client means that it goes through MPS, and Compute that it has a CUDA context of its own.
	Client, Compute bool
}

// Processes lists what runs on a GPU. A process that NVML lists more than once is counted once.
func (l *Library) Processes(uuid string) ([]Process, error) { return onDevice(l, uuid, listProcesses) }

func listProcesses(handle nvml.Device) ([]Process, error) {
	var all []Process
	for _, source := range []struct {
		list            func() ([]nvml.ProcessInfo, nvml.Return)
		client, compute bool
	}{
		{list: handle.GetGraphicsRunningProcesses},
		{list: handle.GetComputeRunningProcesses, compute: true},
		// This is last, as the others can have clients too. One that has just begun must not be killed as if it were none.
		{list: handle.GetMPSComputeRunningProcesses, client: true},
	} {
		listed, ret := source.list()
		if ret != nvml.SUCCESS && (ret != nvml.ERROR_NOT_SUPPORTED || source.compute) {
			return nil, ret
		}
		for _, info := range listed {
			i := slices.IndexFunc(all, func(p Process) bool { return p.PID == int(info.Pid) })
			if i < 0 {
				i, all = len(all), append(all, Process{PID: int(info.Pid), Unknown: true})
			}
			all[i].Client, all[i].Compute = source.client, source.compute
			if info.UsedGpuMemory != math.MaxUint64 {
				all[i].Memory, all[i].Unknown = max(all[i].Memory, size.MiB(info.UsedGpuMemory>>20)), false
			}
		}
	}
	return all, nil
}

// Clients lists the pids of a GPU's MPS clients. It costs a third of Processes.
func (l *Library) Clients(uuid string) ([]int, error) {
	return onDevice(l, uuid, func(handle nvml.Device) (pids []int, err error) {
		listed, ret := handle.GetMPSComputeRunningProcesses()
		for _, info := range listed {
			pids = append(pids, int(info.Pid))
		}
		return pids, check(ret)
	})
}

// Busy returns the percentage of recent time in which any kernel ran. MIG devices have no such figure.
func (l *Library) Busy(uuid string) (int, error) {
	return onDevice(l, uuid, func(handle nvml.Device) (int, error) {
		rates, ret := handle.GetUtilizationRates()
		return int(rates.Gpu), check(ret)
	})
}
