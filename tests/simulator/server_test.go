//go:build node

package simulator_test

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/tests/simulator/sandbox"
)

func TestOneUIDAtATime(t *testing.T) {
	on(t, "t4", func(r rig) {
		daemon := r.Foreground()
		first := r.as(1000).holds("")
		server := r.Server()
		require.Equal(r, 1000, r.status().Holders[0].UID)
		second := r.client("")
		daemon.AwaitOutput("from user 0: Server is not ready")
		r.as(1000).runs("", "mps=true")
		require.False(r, second.Ended())
		first.End(syscall.SIGTERM)
		require.Zero(r, second.Result().Status)
		require.NotEqual(r, server, r.Server())
	})
}

func TestMultiUser(t *testing.T) {
	on(t, "l4x4", func(r rig) {
		r.Foreground("-M")
		r.as(1000).holds("")
		r.as(1001).runs("", "mps=true")
	})
}

func TestFortyEightClientsAGPU(t *testing.T) {
	on(t, "l4x4", func(r rig) {
		r.Foreground()
		for range 48 {
			r.holds("")
		}
		r.fails("", 808)
		r.runs("--device 1", "mps=true")
		require.Len(r, strings.Fields(r.Ask(fmt.Sprint("get_client_list ", r.Server()))), 48)
	})
}

func TestKillingABusyClientFaultsItsGPU(t *testing.T) {
	on(t, "l4x4", func(r rig) {
		r.Foreground()
		neighbour, elsewhere := r.holds(""), r.holds("--device 1")
		r.holds("--busy").End(syscall.SIGKILL)
		require.Equal(r, "FAULT", r.serverStatus())
		r.fails("--device 1", 807)
		neighbour.End(syscall.SIGKILL)
		require.Equal(r, "ACTIVE", r.serverStatus())
		r.runs("", "mps=true")
		require.False(r, elsewhere.Ended())
	})
}

func TestAClientLastsAsLongAsItsDescriptors(t *testing.T) {
	on(t, "t4", func(r rig) {
		r.Foreground()
		for _, tc := range []struct {
			flag, copied string
			faults       int
		}{{"--busy", ".", 0}, {"--endless", ".", 1}, {"--busy", "^/dev/", 2}, {"--busy", "^socket", 3}} {
			client := r.holds("--alloc 1Gi " + tc.flag)
			release := copyDescriptors(r, client.Pid, tc.copied)
			client.End(syscall.SIGKILL)
			if tc.copied == "." {
				require.True(r, r.status().GPUs[0].Processes[1].Dead)
				reply := r.Ask(fmt.Sprint("terminate_client ", r.Server(), " ", client.Pid))
				require.Equal(r, fmt.Sprintf("Invalid process %d!\n1\n", client.Pid), reply)
			}
			if tc.faults == 0 {
				card := r.card(0)
				r.Until("its work shows", func() bool { return must(card.GetUtilizationRates()).Gpu > 0 })
				r.Until("its work has finished", func() bool { return must(card.GetUtilizationRates()).Gpu == 0 })
			}
			if tc.copied == "." {
				release()
			}
			require.Equal(r, tc.faults, r.status().ServerFaults, tc)
			require.Len(r, r.status().GPUs[0].Processes, 1)
		}
	})
}

// copyDescriptors copies those whose links match, but for the standard three and the connection that stands for the driver's calls.
func copyDescriptors(r rig, pid int, pattern string) (release func()) {
	handle, err := orPanic(proc.Find(pid)).Open()
	require.NoError(r, err)
	defer handle.Close()
	var copies []int
	for fd, link := range orPanic(handle.Descriptors()) {
		if fd <= 2 || !regexp.MustCompile(pattern).MatchString(link) {
			continue
		}
		copied := orPanic(handle.Copy(fd))
		if kind, _ := unix.GetsockoptInt(copied, unix.SOL_SOCKET, unix.SO_TYPE); kind == unix.SOCK_STREAM {
			require.NoError(r, unix.Close(copied))
		} else {
			copies = append(copies, copied)
		}
	}
	return func() {
		for _, fd := range copies {
			require.NoError(r, unix.Close(fd))
		}
	}
}

func TestTerminateClientIsSafe(t *testing.T) {
	on(t, "t4", func(r rig) {
		r.Foreground()
		neighbour, stubborn := r.holds(""), r.holds("--busy --ignore-term")
		terminate := func(m sandbox.MPS, p *sandbox.Process) string {
			return m.Ask(fmt.Sprint("terminate_client ", r.Server(), " ", p.Pid))
		}
		require.Contains(r, terminate(r.As(1000), stubborn), "Insufficient privileges")
		require.Equal(r, "0\n", terminate(r.MPS, stubborn))
		require.Equal(r, -1, stubborn.End(syscall.SIGKILL).Status)
		require.Equal(r, "ACTIVE", r.serverStatus())
		require.Regexp(r, fmt.Sprintf(`\n%d +0 +%d +GPU-bae34403-0128-5d25 +\d+ +gpu-client\n$`, neighbour.Pid, r.Server()), r.Ask("ps"))
		require.Equal(r, "0\n", terminate(r.MPS, neighbour))
		r.requireError(neighbour, 810)
	})
}

func TestClientOutlivesTheDaemonButNotTheServer(t *testing.T) {
	on(t, "t4", func(r rig) {
		daemon := r.Foreground()
		client, server := r.holds(""), r.Server()
		daemon.End(syscall.SIGKILL)
		require.Len(r, r.status().GPUs[0].Processes, 2)
		require.NoError(r, syscall.Kill(server, syscall.SIGKILL))
		r.requireError(client, 806)

		r.Foreground()
		client = r.holds("")
		r.Ask("quit -t 1")
		r.requireError(client, 806)
		require.Empty(r, r.status().Holders)
	})
}

func TestServerDropsCardsOlderThanVolta(t *testing.T) {
	sandbox.Run(t, func(b sandbox.Box) {
		const p4 = "  - {uuid: GPU-00000000-0000-0000-0000-000000000004, model: Tesla P4, " +
			"memory: 7680Mi, sms: 20, capability: \"6.1\", minor: 1}\n"
		r := install(b, b.Write("/run/node.yaml", b.Read(nodeFile("t4"))+p4))
		r.with("CUDA_VISIBLE_DEVICES=1").Foreground()
		r.fails("", 805)
		r.Send("quit").Result()
		r.Foreground()
		r.runs("", r.gpus[0].UUID)
		r.fails("--device 1", 101)
	})
}

func TestStagedServerFaults(t *testing.T) {
	on(t, "l4x4", func(r rig) {
		daemon := r.Foreground()
		r.gpusim("fault server-silent")
		r.fails("", 805)
		require.NotContains(r, daemon.Stdout(), "Other")
		r.gpusim("clear")

		r.gpusim("fault server-fails no-room")
		r.fails("", 805)
		daemon.AwaitOutput("Failed to start : no-room")
		r.gpusim("clear server-fails")

		for _, fault := range []string{"server-hangs", "server-slow 1h"} {
			r.gpusim("fault " + fault)
			client := r.client("")
			r.Until("a server holds the driver", func() bool { return len(r.status().Holders) > 0 })
			require.Equal(r, "INITIALIZING", r.serverStatus())
			r.gpusim("clear")
			require.Zero(r, client.Result().Status)

			r.gpusim("fault server-fault --gpu 2")
			r.fails("", 807)
			r.Ask(fmt.Sprint("shutdown_server ", r.Server(), " -f"))
			r.Until("the server has gone", func() bool { return r.Ask("get_server_list") == "" })
		}
	})
}
