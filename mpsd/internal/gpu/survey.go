package gpu

import (
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/size"
)

// Survey is the node as NVML shows it now.
type Survey struct {
	Node node.Node
	// Lost has the error of each GPU that was there before and no longer answers.
	Lost map[string]error
}

// Survey lists the GPUs in NVML's order, which is PCI order. A card that has
// stopped answering keeps the entries that it had in before.
func (l *Library) Survey(before node.Node) (Survey, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.startLocked(); err != nil {
		return Survey{}, err
	}
	version, ret := l.nvml.SystemGetDriverVersion()
	if ret != nvml.SUCCESS {
		return Survey{}, fmt.Errorf("read the driver's version: %w", ret)
	}
	count, ret := l.nvml.DeviceGetCount()
	if ret != nvml.SUCCESS {
		return Survey{}, fmt.Errorf("count the GPUs: %w", ret)
	}
	survey := Survey{Node: node.Node{Driver: node.Driver(version)}, Lost: map[string]error{}}
	clear(l.instances)
	earlier := byCard(before.GPUs)
	for index := range count {
		gpus, err := l.cardLocked(index)
		if err != nil {
			// It keeps its place, so that the other cards keep their indexes.
			gpus = []node.GPU{{UUID: fmt.Sprintf("GPU-unknown-%d", index), Model: "unknown"}}
			if len(earlier) == count {
				gpus = earlier[index]
			}
			for _, gpu := range gpus {
				survey.Lost[gpu.UUID] = err
			}
		}
		survey.Node.GPUs = append(survey.Node.GPUs, gpus...)
	}
	if len(survey.Node.GPUs) == 0 {
		return Survey{}, problem.DriverNoGPU.New("the driver finds no GPU")
	}
	return survey, nil
}

func byCard(gpus []node.GPU) [][]node.GPU {
	var cards [][]node.GPU
	for i, gpu := range gpus {
		if i == 0 || gpu.Parent == "" || gpu.Parent != gpus[i-1].Parent {
			cards = append(cards, nil)
		}
		cards[len(cards)-1] = append(cards[len(cards)-1], gpu)
	}
	return cards
}

// cardLocked returns a whole card, or its MIG devices.
func (l *Library) cardLocked(index int) ([]node.GPU, error) {
	handle, ret := l.nvml.DeviceGetHandleByIndex(index)
	if ret != nvml.SUCCESS {
		return nil, ret
	}
	minor, ret := handle.GetMinorNumber()
	if ret != nvml.SUCCESS {
		return nil, ret
	}
	major, revision, ret := handle.GetCudaComputeCapability()
	if ret != nvml.SUCCESS {
		return nil, ret
	}
	card, err := l.describeLocked(handle, node.GPU{Minor: minor, Capability: fmt.Sprintf("%d.%d", major, revision)})
	// A card in MIG mode may refuse to give its own memory, which isn't needed.
	if mode, _, ret := handle.GetMigMode(); ret == nvml.SUCCESS && mode == nvml.DEVICE_MIG_ENABLE && card.UUID != "" {
		l.watchLocked(card.UUID, handle)
		return l.migDevicesLocked(handle, card)
	}
	if err != nil {
		return nil, err
	}
	l.watchLocked(card.UUID, handle)
	if cores, ret := handle.GetNumGpuCores(); ret == nvml.SUCCESS {
		card.SMs = smCount(cores, major, revision)
	}
	return []node.GPU{card}, nil
}

func (l *Library) migDevicesLocked(parent nvml.Device, card node.GPU) ([]node.GPU, error) {
	slots, ret := parent.GetMaxMigDeviceCount()
	if ret != nvml.SUCCESS {
		return nil, ret
	}
	var gpus []node.GPU
	for slot := range slots {
		handle, ret := parent.GetMigDeviceHandleByIndex(slot)
		if ret == nvml.ERROR_NOT_FOUND || ret == nvml.ERROR_INVALID_ARGUMENT {
			continue
		} else if ret != nvml.SUCCESS {
			return nil, ret
		}
		gpu, err := l.describeLocked(handle, node.GPU{Minor: card.Minor, Capability: card.Capability, Parent: card.UUID})
		if err != nil {
			return nil, err
		}
		if attributes, ret := handle.GetAttributes(); ret == nvml.SUCCESS {
			gpu.SMs = int(attributes.MultiprocessorCount)
		}
		if id, ret := handle.GetGpuInstanceId(); ret == nvml.SUCCESS {
			key := instance{card.UUID, uint32(id)}
			l.instances[key] = append(l.instances[key], gpu.UUID)
		}
		gpus = append(gpus, gpu)
	}
	return gpus, nil
}

// describeLocked adds what cards and MIG devices both have.
func (l *Library) describeLocked(handle nvml.Device, gpu node.GPU) (node.GPU, error) {
	uuid, ret := handle.GetUUID()
	if ret != nvml.SUCCESS {
		return gpu, ret
	}
	gpu.UUID, l.handles[uuid] = uuid, handle
	if gpu.Model, ret = handle.GetName(); ret != nvml.SUCCESS {
		return gpu, ret
	}
	// Drivers before 510 lack the second version of the call, and calling a missing symbol is fatal.
	if l.nvml.Extensions().LookupSymbol("nvmlDeviceGetMemoryInfo_v2") == nil {
		if memory, ret := handle.GetMemoryInfo_v2(); ret == nvml.SUCCESS {
			gpu.Memory = size.MiB((memory.Total - memory.Reserved) >> 20)
			return gpu, nil
		}
	}
	memory, ret := handle.GetMemoryInfo()
	if ret == nvml.SUCCESS {
		gpu.Memory = size.MiB(memory.Total >> 20)
	} else if ret != nvml.ERROR_NOT_SUPPORTED { // Unified memory has no figure.
		return gpu, ret
	}
	return gpu, nil
}

// smCount derives what NVML has no call for. It is 0 for a design whose cores per SM are not known.
func smCount(cores, major, revision int) int {
	switch capability := major*10 + revision; {
	case capability >= 70 && capability <= 80:
		return cores / 64
	case capability >= 86 && capability <= 121:
		return cores / 128
	}
	return 0
}
