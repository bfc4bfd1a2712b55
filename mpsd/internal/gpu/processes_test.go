package gpu

import (
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// startingClient is a GPU on which a client makes its context after some of NVML's lists have been read.
type startingClient struct {
	nvml.Device
	listsBefore int
}

func (d *startingClient) list() ([]nvml.ProcessInfo, nvml.Return) {
	d.listsBefore--
	if d.listsBefore >= 0 {
		return nil, nvml.SUCCESS
	}
	return []nvml.ProcessInfo{{Pid: 7, UsedGpuMemory: 1 << 30}}, nvml.SUCCESS
}

func (d *startingClient) GetMPSComputeRunningProcesses() ([]nvml.ProcessInfo, nvml.Return) {
	return d.list()
}
func (d *startingClient) GetComputeRunningProcesses() ([]nvml.ProcessInfo, nvml.Return) {
	return d.list()
}
func (d *startingClient) GetGraphicsRunningProcesses() ([]nvml.ProcessInfo, nvml.Return) {
	return d.list()
}

func TestAClientThatStartsBetweenTheListsIsStillAClient(t *testing.T) {
	for listsBefore := range 3 {
		processes, err := listProcesses(&startingClient{listsBefore: listsBefore})
		require.NoError(t, err)
		assert.Equal(t, []Process{{PID: 7, Memory: 1024, Client: true}}, processes)
	}
}
