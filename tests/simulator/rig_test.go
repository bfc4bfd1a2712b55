//go:build node

package simulator_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/nodefile"
	"mpshare.dev/mpshare/tests/simulator"
	"mpshare.dev/mpshare/tests/simulator/sandbox"
)

const quarter = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=4096M"

// rig is a sandbox with a driver, and a pipe directory that has no daemon yet.
type rig struct {
	sandbox.MPS
	gpus []node.GPU
}

func nodeFile(name string) string { return sandbox.Repo("tests/nodes", name+".yaml") }

func on(t *testing.T, name string, body func(r rig)) {
	sandbox.Run(t, func(b sandbox.Box) { body(install(b, nodeFile(name))) })
}

func install(b sandbox.Box, file string, flags ...string) rig {
	b.Must(append([]string{"gpusim", "install", "--gpus", file}, flags...)...)
	n, err := nodefile.Load(file)
	require.NoError(b, err)
	return rig{b.MPS("/run/pipe"), n.GPUs}
}

func (r rig) as(uid int) rig { return rig{r.As(uid), r.gpus} }

func (r rig) with(env ...string) rig { return rig{r.With(env...), r.gpus} }

func (r rig) gpusim(args string) { r.Must(strings.Fields("gpusim " + args)...) }

func (r rig) status() (status simulator.Status) {
	require.NoError(r, json.Unmarshal([]byte(r.Must("gpusim", "status")), &status))
	return status
}

func (r rig) client(flags string) *sandbox.Process {
	return r.Start(r.Command(strings.Fields("gpu-client " + flags)...))
}

// runs requires a client to succeed, and to print these words.
func (r rig) runs(flags, words string) {
	r.Helper()
	result := r.client(flags).Result()
	require.Zero(r, result.Status, result.Stderr)
	require.Contains(r, result.Stdout, words)
}

func (r rig) fails(flags string, code int) {
	r.Helper()
	r.requireError(r.client(flags), code)
}

func (r rig) requireError(client *sandbox.Process, code int) {
	r.Helper()
	result := client.Result()
	require.Contains(r, result.Stderr, fmt.Sprintf("(%d)", code), result.Stdout)
	require.Equal(r, 1, result.Status)
}

// holds starts a client that stays.
func (r rig) holds(flags string) *sandbox.Process {
	r.Helper()
	client := r.client("--hold inf " + flags)
	client.AwaitOutput("allocated=")
	return client
}

func (r rig) serverStatus() string {
	return strings.TrimSpace(r.Ask(fmt.Sprint("get_server_status ", r.Server())))
}

// card opens NVML and returns a card.
func (r rig) card(index int) nvml.Device {
	r.Helper()
	require.Equal(r, nvml.SUCCESS, nvml.Init())
	return must(nvml.DeviceGetHandleByIndex(index))
}

func must[T any](value T, code nvml.Return) T {
	if code != nvml.SUCCESS {
		panic(code)
	}
	return value
}

func codeOf[T any](_ T, code nvml.Return) nvml.Return { return code }

func orPanic[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
