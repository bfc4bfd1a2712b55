// Package edits turns a share into what a container gets, and checks that a
// container can take it and still has it. It touches no file: front ends deliver a grant.
package edits

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/size"
)

// The variables that a grant sets.
const (
	EnvPipeDirectory   = "CUDA_MPS_PIPE_DIRECTORY"
	envMemoryLimit     = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
	envCeiling         = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
	envPriority        = "CUDA_MPS_CLIENT_PRIORITY"
	envNvidiaDevices   = "NVIDIA_VISIBLE_DEVICES"
	envDeviceOrder     = "CUDA_DEVICE_ORDER"
	envCUDADevices     = "CUDA_VISIBLE_DEVICES"
	envGrantedGPUs     = "MPSHARE_GRANTED_GPUS"
	envGrantedMemory   = "MPSHARE_GRANTED_MEMORY"
	envGrantedFraction = "MPSHARE_GRANTED_FRACTION"
)

// Where a container finds MPS.
const (
	PipeRoot = "/run/nvidia-mps"
	ShmPath  = "/dev/shm"
)

// contextMemory is what MPSHARE_GRANTED_FRACTION leaves for the CUDA context.
const contextMemory size.MiB = 512

// Grant is all that a container gets for its share.
type Grant struct {
	// GPUs are the share's UUIDs, in the node's order. An older mpsd leaves them out.
	GPUs []string `json:"gpus,omitempty"`
	// Devices are CDI names, which bring the device nodes and the driver's libraries.
	Devices []string           `json:"devices"`
	Edits   cdi.ContainerEdits `json:"edits"`
}

// Pool is where a pool's files are on the host.
type Pool struct {
	PipeDir string
	// ShmDir is empty if clients keep their own /dev/shm.
	ShmDir string
}

// Env returns a share's variables as NAME=VALUE. The share's GPUs must be among gpus.
func Env(share booking.Share, gpus []booking.GPU, privileged bool) []string {
	var limits []string
	least, thousandths, mig := share.Slices[0].Memory, size.MiB(1000), false
	for i, slice := range share.Slices {
		gpu := gpus[slices.IndexFunc(gpus, func(gpu booking.GPU) bool { return gpu.UUID == slice.UUID })]
		limits = append(limits, fmt.Sprintf("%d=%dM", i, int64(slice.Memory)))
		least = min(least, slice.Memory)
		thousandths = min(thousandths, max(slice.Memory-contextMemory, 0)*1000/max(gpu.Memory, 1))
		mig = gpu.IsMIG()
	}
	if mig { // A process sees one MIG device, whichever it picks.
		limits = []string{fmt.Sprintf("0=%dM", int64(least))}
	}
	priority := "0"
	if share.LowPriority {
		priority = "1"
	}
	uuids := strings.Join(share.UUIDs(), ",")
	env := []string{
		EnvPipeDirectory + "=" + pipePath(0),
		envMemoryLimit + "=" + strings.Join(limits, ","),
		envCeiling + "=" + strconv.Itoa(share.Ceiling),
		envPriority + "=" + priority,
		envNvidiaDevices + "=void",
		envDeviceOrder + "=PCI_BUS_ID",
		envGrantedGPUs + "=" + uuids,
		envGrantedMemory + "=" + strconv.FormatInt(int64(least), 10),
		fmt.Sprintf("%s=%d.%03d", envGrantedFraction, int64(thousandths/1000), int64(thousandths%1000)),
	}
	if privileged { // It has every GPU's device node.
		env = append(env, envCUDADevices+"="+uuids)
	}
	return env
}

// Mounts returns the mounts that connect a container to its pools, given in the share's order.
func Mounts(pools []Pool) []*cdi.Mount {
	var mounts []*cdi.Mount
	for i, pool := range pools {
		mounts = append(mounts, bind(pool.PipeDir, pipePath(i), "ro"))
	}
	if shm := pools[0].ShmDir; shm != "" {
		mounts = append(mounts, bind(shm, ShmPath, "rw"))
	}
	return mounts
}

func bind(source, destination, access string) *cdi.Mount {
	return &cdi.Mount{
		HostPath: source, ContainerPath: destination, Type: "bind",
		Options: []string{"bind", access, "nosuid", "nodev", "noexec"},
	}
}

func pipePath(index int) string { return path.Join(PipeRoot, strconv.Itoa(index)) }
