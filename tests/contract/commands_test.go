//go:build node

package contract

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/simulator/sandbox"
)

const mayNotQuit = "Not enough privilege to execute quit command\n"

func TestRepliesWithNoServer(t *testing.T) {
	forEach(t, func(s subject) {
		require.Equal(s, noDaemon, s.Send("get_server_list").Result())
		s.background()
		requireReplies(s.MPS, []exchange{
			{"get_server_list", ""},
			{"get_server_status 99999", s.statusReply("Server 99999 not found\n")},
			{"get_server_status", s.statusReply("A server PID is required\n")},
			{"get_client_list 99999", "Server 99999 not found\n"},
			{"get_client_list", "Server 0 not found\n"},
			{"get_device_client_list", ""},
			{"ps", "Server not found\n"},
			{"ps -p 99999", "Server 99999 not found\nServer 99999 not found\n\n"},
			{"terminate_client 99999 99998", "Server 99999 not found\nServer 99999 not found!\n1\n"},
			{"shutdown_server 99999 -f", "Server 99999 not found\n"},
			{"set_active_thread_percentage 99999 20", "Server 99999 not found\n"},
			{"get_device_pinned_mem_limit 99999 0", "Server 99999 not found\n"},
			{"start_server", "A user id (UID) is required to start a new server\n"},
			{"bogus", "Unknown command \"bogus\"\n"},
			{"", "Unknown command \"\"\n"},
			{"get_default_active_thread_percentage", "100.0\n"},
			{"set_default_active_thread_percentage 25", "25.0\n"},
			{"set_default_active_thread_percentage 0", "25.0\n"},
			{"set_default_active_thread_percentage 101", "25.0\n"},
			{"get_default_device_pinned_mem_limit 0", ""},
			{"set_default_device_pinned_mem_limit 0 4096M", ""},
			{"get_default_device_pinned_mem_limit 0", "4G\n"},
			{"set_default_device_pinned_mem_limit 0 900M", ""},
			{"get_default_device_pinned_mem_limit 0", "900M\n"},
			{"set_default_device_pinned_mem_limit 0 2048", ""},
			{"get_default_device_pinned_mem_limit 0", "2G\n"},
			{"set_default_client_priority 1", ""},
			{"get_default_client_priority", "1\n"},
			{"set_default_client_priority 2", "Invalid priority value - must be 0 or 1!\n"},
			{"get_default_client_priority\nps", "1\nServer not found\n"},
		})
		requireReplies(s.As(tenant), []exchange{
			{"get_server_list", ""},
			{"start_server -uid 0", s.denied("start server for another user")},
			{"set_default_active_thread_percentage 10", s.settingReply(tenant, "10.0\n")},
			{"quit", mayNotQuit},
		})
		require.Empty(s, s.Ask("quit"))
		s.Until("the daemon has cleaned up", func() bool { return s.files() == "control control_lock control_privileged" })
	})
}

func TestRepliesWhileTheServerStarts(t *testing.T) {
	forEach(t, func(s subject) {
		s = s.withSleepingServer()
		s.background()
		require.Empty(s, s.Ask("start_server -uid 0"))
		pid := s.Server()
		requireReplies(s.MPS, []exchange{
			{fmt.Sprint("get_server_status ", pid), s.statusReply("INITIALIZING\n")},
			{"start_server -uid 1000", ""},
			{"get_server_list", fmt.Sprintln(pid)},
			{fmt.Sprint("get_client_list ", pid), ""},
			{"ps", "Server not found\n"},
			{fmt.Sprint("terminate_client ", pid, " 99998"), fmt.Sprintf("Server %d not found!\n1\n", pid)},
		})
	})
}

// A tenant has the pipe directory less the privileged socket, as mpsd leaves it.
// The server is root's, and is still starting.
func TestWhatATenantCanDo(t *testing.T) {
	forEach(t, func(s subject) {
		s = s.withSleepingServer()
		daemon := s.Foreground()
		owner := s.Box.MPS(s.Mkdir("/run/private", 0o700))
		require.NoError(s, os.Link(s.Pipe+"/control", owner.Pipe+"/control"))
		require.NoError(s, os.Rename(s.Pipe+"/control_privileged", owner.Pipe+"/control_privileged"))
		require.Empty(s, owner.Ask("start_server -uid 0"))
		pid := owner.Server()
		on := func(format string) string { return fmt.Sprintf(format, pid) }

		for _, uid := range []int{tenant, 0} {
			rootOnly := func(action string) string {
				if uid == 0 {
					return ""
				}
				return s.denied(action)
			}
			requireReplies(owner, []exchange{
				{"set_default_active_thread_percentage 50", "50.0\n"},
				{"set_default_device_pinned_mem_limit 0 2G", ""},
				{"set_default_client_priority 0", ""},
			})
			requireReplies(s.As(uid), []exchange{
				{"get_server_list", on("%d\n")},
				{on("get_server_status %d"), s.statusReply("INITIALIZING\n")},
				{on("get_client_list %d"), ""},
				{"get_device_client_list", ""},
				{"ps", "Server not found\n"},
				{on("get_active_thread_percentage %d"), ""},
				{on("get_device_pinned_mem_limit %d 0"), ""},

				{"set_default_active_thread_percentage 10", s.settingReply(uid, "10.0\n")},
				{"set_default_device_pinned_mem_limit 0 1G", s.settingReply(uid, "")},
				{"set_default_client_priority 1", s.settingReply(uid, "")},
				{"get_default_active_thread_percentage", since(s, 550, "50.0\n", "10.0\n")},
				{"get_default_device_pinned_mem_limit 0", since(s, 550, "2G\n", "1G\n")},
				{"get_default_client_priority", since(s, 550, "0\n", "1\n")},

				// These need a ready server, and stop before they look at who asks.
				{on("set_active_thread_percentage %d 10"), ""},
				{on("set_device_pinned_mem_limit %d 0 1G"), ""},
				{on("terminate_client %d 99998"), on("Server %d not found!\n1\n")},

				{"start_server -uid 1000", ""},
				{"start_server -uid 1001", rootOnly("start server for another user")},
				{"quit", mayNotQuit},
				{"quit -t 0", mayNotQuit},
				{on("shutdown_server %d"), rootOnly("shutdown another user's server")},
				{on("shutdown_server %d -f"), rootOnly("shutdown another user's server")},
			})
		}
		s.Until("the root tenant's shutdown_server has ended the server", func() bool { return !sandbox.Alive(pid) })

		s.cuInit(tenant)
		daemon.AwaitOutput("from user 1000: Server is not ready")
		require.Empty(s, owner.Ask("quit -t 1"))
		daemon.Result()
	})
}

// These are the commands and replies with which mpsd sets up a share's own daemon, beside others.
func TestDaemonsKeepTheirOwnLimits(t *testing.T) {
	forEach(t, func(s subject) {
		var daemons []sandbox.MPS
		for i := range 3 {
			own := subject{s.Box.MPS(fmt.Sprint("/run/own-", i)).With("CUDA_VISIBLE_DEVICES="), s.branch}
			own = subject{own.With("PATH=" + s.Mkdir(fmt.Sprint("/usr/stand-in-", i), 0o755) + ":" + sandbox.SystemPath), s.branch}
			own.Write(fmt.Sprintf("/usr/stand-in-%d/nvidia-cuda-mps-server", i), "#!/bin/sh\nexec sleep 600\n")
			own.Foreground()
			const setAndGet = "set_default_device_pinned_mem_limit %d %dM\nget_default_device_pinned_mem_limit %[1]d"
			requireReplies(own.MPS, []exchange{
				{"set_default_active_thread_percentage 100", "100.0\n"},
				{fmt.Sprint("set_default_active_thread_percentage ", i+1), fmt.Sprintf("%d.0\n", i+1)},
				{fmt.Sprintf(setAndGet, 0, 1021+i), fmt.Sprintf("%dM\n", 1021+i)},
				{fmt.Sprintf(setAndGet, 1, 142947), "139G\n"},
				{fmt.Sprintf(setAndGet, 2, 1024), "1G\n"},
				{fmt.Sprintf(setAndGet, 7, 2047), "1G\n"},
				{fmt.Sprint("start_server -uid ", tenant+i), ""},
			})
			daemons = append(daemons, own.MPS)
		}
		servers := map[int]bool{}
		for i, daemon := range daemons {
			require.Equal(s, fmt.Sprintf("%dM\n", 1021+i), daemon.Ask("get_default_device_pinned_mem_limit 0"))
			servers[daemon.Server()] = true
		}
		require.Len(s, servers, len(daemons))

		first := daemons[0].Server()
		require.Empty(s, daemons[0].Ask(fmt.Sprintf("shutdown_server %d -f", first)))
		s.Until("that server has ended", func() bool { return !sandbox.Alive(first) })
		require.True(s, sandbox.Alive(daemons[1].Server()))
	})
}
