//go:build node

package simulator_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

// The figures in this file were measured on a real H200 with driver 580.178.04.

func ceiling(percentage int) string {
	return fmt.Sprint("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=", percentage)
}

func memoryLimit(entries string) string { return "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=" + entries }

func TestCeilingsRoundDownToPairsOfSMs(t *testing.T) {
	on(t, "h200", func(r rig) {
		r.Foreground()
		for percentage, sms := range map[int]int{21: 26, 25: 32, 33: 42, 99: 130, 100: 132} {
			r.with(ceiling(percentage)).runs("", fmt.Sprintf("sms=%d ", sms))
		}
	})
}

func TestContextGrowsWithItsSMs(t *testing.T) {
	on(t, "h200", func(r rig) {
		r.Foreground()
		for _, tc := range []struct {
			flags           string
			percentage, mib int
		}{
			{"", 100, 514}, {"", 10, 72}, {"", 2, 58},
			{"--as pytorch", 100, 612}, {"--as pytorch", 50, 323}, {"--as pytorch", 25, 172},
			{"--as pytorch --libraries", 100, 685},
		} {
			r.with(quarter, ceiling(tc.percentage)).runs(tc.flags, fmt.Sprintf("free=%dMi ", 4096-tc.mib))
		}
		r.with(memoryLimit("0=512M")).fails("--as pytorch", 2)
	})
}

func TestNVMLReadsOverTheLimit(t *testing.T) {
	on(t, "h200", func(r rig) {
		r.Foreground()
		client := r.with(quarter).holds("--fill")
		require.Contains(r, client.Stdout(), "free=0Mi")
		require.EqualValues(r, 4098*mib, must(r.card(0).GetMPSComputeRunningProcesses())[0].UsedGpuMemory)
		require.EqualValues(r, (4098+66)*mib, must(r.card(0).GetMemoryInfo_v2()).Used)
	})
}

func TestFrameworksTakeAFractionOfTheWholeCard(t *testing.T) {
	on(t, "h200", func(r rig) {
		r.Foreground()
		small := r.with(quarter)
		refused := small.client("--as vllm --fraction 0.025").Result()
		require.Contains(r, refused.Stderr, "vLLM wants 3578Mi, and only 3484Mi is free")
		require.Equal(r, 1, refused.Status)
		small.runs("--as vllm --fraction 0.022", "allocated=3149Mi")

		starved := small.with("XLA_PYTHON_CLIENT_MEM_FRACTION=0.025").client("--as jax").Result()
		require.Contains(r, starved.Stderr, "cublasCreate: CUDA_ERROR_OUT_OF_MEMORY")
		r.with(memoryLimit("0=8192M")).runs("--as jax", "allocated=6937Mi") // The real one took 6938.
	})
}

func TestAnEntryForAnUnseenDeviceLiftsEveryLimit(t *testing.T) {
	on(t, "h200", func(r rig) {
		r.Foreground()
		r.Ask("set_default_device_pinned_mem_limit 0 6G")
		r.fails("--alloc 7Gi", 2)
		r.with(memoryLimit("0=8G")).fails("--alloc 7Gi", 2)
		r.with(memoryLimit(r.gpus[0].UUID+"=4096M")).fails("--alloc 5Gi", 2)
		r.with(memoryLimit("0=4096M,1=4096M")).runs("--alloc 7Gi", "mps=true")
		r.with(memoryLimit("0=4096M,GPU-00000000-0000-0000-0000-000000000000=4096M")).runs("--alloc 7Gi", "mps=true")
	})
}
