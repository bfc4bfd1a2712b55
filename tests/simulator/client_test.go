//go:build node

package simulator_test

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/simulator/sandbox"
)

func TestLimitsBindOnlyUnderMPS(t *testing.T) {
	on(t, "l4x4", func(r rig) {
		limited := r.with(quarter, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=33")
		limited.runs("--alloc 5Gi", "sms=58 free=17673Mi total=23034Mi mps=false")
		r.Foreground()
		limited.runs("--alloc 3Gi", "sms=18 free=930Mi total=23034Mi mps=true")
		limited.runs("--alloc 4002Mi", "free=0Mi")
		limited.fails("--alloc 4003Mi", 2)
		limited.runs("--alloc 5Gi --device 1", r.gpus[1].UUID)
		limited.runs("--alloc 5Gi --graphics", "mps=false")
		limited.with("CUDA_VISIBLE_DEVICES="+r.gpus[2].UUID).runs("", r.gpus[2].UUID+" sms=18 free=4002Mi")
		limited.with("CUDA_VISIBLE_DEVICES=").fails("", 100)
		limited.fails("--device 4", 101)
		r.with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=3").fails("", 999)
		r.with("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=4").runs("", "sms=2 ")
	})
}

func TestDefaultsReachOnlyTheNextServer(t *testing.T) {
	on(t, "t4", func(r rig) {
		r.Foreground()
		r.runs("", "sms=40")
		r.Ask("set_default_active_thread_percentage 50\nset_default_device_pinned_mem_limit 0 1G")
		r.runs("", "sms=40")
		r.Ask(fmt.Sprint("shutdown_server ", r.Server()))
		r.with(quarter).runs("", "sms=20 free=923Mi")
	})
}

func TestNeighboursTakePhysicalMemory(t *testing.T) {
	on(t, "t4", func(r rig) {
		r.Foreground()
		greedy := r.holds("--alloc 12Gi")
		r.with(quarter).fails("--alloc 3Gi", 2)
		greedy.End(syscall.SIGKILL)
		r.with(quarter).runs("--alloc 3Gi", "mps=true")
	})
}

func TestClientNeedsItsDeviceNodes(t *testing.T) {
	on(t, "mixed", func(r rig) {
		r.runs("", r.gpus[0].UUID)
		r.Must("chmod", "600", "/dev/nvidia0")
		r.as(1000).runs("", r.gpus[1].UUID)
		r.Must("rm", "/dev/nvidia0", "/dev/nvidia1")
		r.runs("", r.gpus[2].UUID)
		r.Must("rm", "/dev/nvidia-uvm")
		r.fails("", 100)
	})
}

func TestSharedMemoryIsNeededBefore580(t *testing.T) {
	for name, want := range map[string]string{"t4": "(805)", "l4x4": "mps=true"} {
		t.Run(name, func(t *testing.T) {
			on(t, name, func(r rig) {
				r.Foreground()
				result := r.Exec(r.Command("unshare", "--mount", "sh", "-c", "mount -t tmpfs tmpfs /dev/shm && gpu-client 2>&1"))
				require.Contains(r, result.Stdout, want)
			})
		})
	}
}

func TestExclusiveModeAllowsOneContext(t *testing.T) {
	on(t, "t4", func(r rig) {
		require.Equal(r, nvml.SUCCESS, r.card(0).SetComputeMode(nvml.COMPUTEMODE_EXCLUSIVE_PROCESS))
		outsider := r.holds("")
		daemon := r.Foreground()
		r.fails("", 805)
		daemon.AwaitOutput("busy or unavailable")
		outsider.End(syscall.SIGTERM)
		r.runs("", "mps=true")
		r.with("CUDA_MPS_PIPE_DIRECTORY=/nowhere").fails("", 46)
		r.runs("--graphics", "mps=false")
	})
}

func TestLibcuda(t *testing.T) {
	on(t, "t4", func(r rig) {
		r.Must("gcc", "-o", "/usr/bin/memory", "testdata/memory.c", "-lcuda")
		r.Foreground()
		require.Equal(r, sandbox.Result{Stdout: `0 version 12040
3 before cuInit
0 count 1
0 Tesla T4
0 ba..dd
0 10 SMs
0 total 15360
201 with no context
0 first
2 second
0 free 4027
1 freed twice
0 CUDA_ERROR_NOT_SUPPORTED
`}, r.Exec(r.With(quarter, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25").Command("memory")))
	})
}

func TestClientFlags(t *testing.T) {
	on(t, "t4", func(r rig) {
		r.runs("--alloc=1.5Gi --hold 0m0.01s", "allocated=1536Mi")
		r.runs("--alloc 4G --hold 10ms", "allocated=3814Mi")
		for _, flags := range []string{
			"--alloc 4Gx", "--alloc -1Gi", "--alloc=", "--hold soon", "--as caffe", "--fraction 2", "--fraction=",
		} {
			result := r.client(flags).Result()
			require.Contains(r, result.Stderr, "write it like", flags)
			require.Equal(r, 2, result.Status, flags)
		}
	})
}

func TestAUUIDKeyLiftsEveryLimitBefore580(t *testing.T) {
	on(t, "t4", func(r rig) {
		r.Foreground()
		r.with(memoryLimit(r.gpus[0].UUID+"=1G")).runs("--alloc 5Gi", "mps=true")
	})
}
