package mps

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/wait"
)

// fakeFrontEnd logs each command, and answers with the file of that name.
const fakeFrontEnd = `#!/bin/sh
read -r command arguments
cd "$(dirname "$0")" && echo "$command" >>commands && echo "$arguments" >arguments
if [ -f "$command" ]; then cat "$command"; fi
`

// rig supervises a process that stands for a server, through a front end whose replies the test sets.
type rig struct {
	*serverSupervisor
	t      *testing.T
	dir    string
	server proc.ID
}

func newRig(t *testing.T) rig {
	dir, err := os.MkdirTemp("/tmp", "mps") // Every folder above a pool must be searchable by all.
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	log, _ := test.NewNullLogger()
	pool := &Pool{Spec: Spec{Dir: dir}, log: log, trigger: wait.NewTrigger(), changed: make(chan struct{})}
	ctl := control{program: filepath.Join(dir, "front-end"), env: []string{"PATH=/usr/bin:/bin"}, timeout: time.Minute}
	r := rig{&serverSupervisor{pool: pool, base: ctl, ctl: ctl}, t, dir, startProcess(t)}
	require.NoError(t, makeDir(dir, 0o711))
	require.NoError(t, makeDir(pool.pipeDir(), 0o755))
	require.NoError(t, os.WriteFile(ctl.program, []byte(fakeFrontEnd), 0o755))
	r.reply("pipe/control", "")
	r.reply("get_server_list", fmt.Sprint(r.server.PID))
	r.reply("get_server_status", stateActive)
	return r
}

func startProcess(t *testing.T) proc.ID {
	cmd := exec.CommandContext(t.Context(), "sleep", "1000")
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { assert.Error(t, cmd.Wait()) })
	info, err := proc.Find(cmd.Process.Pid)
	require.NoError(t, err)
	return info.ID
}

func (r rig) reply(command, text string) {
	require.NoError(r.t, os.WriteFile(filepath.Join(r.dir, command), []byte(text), 0o644))
}

// mustPoll returns the commands that one poll sends.
func (r rig) mustPoll() []string {
	r.reply("commands", "")
	_, err := r.poll(r.t.Context())
	require.NoError(r.t, err)
	sent, err := os.ReadFile(filepath.Join(r.dir, "commands"))
	require.NoError(r.t, err)
	return strings.Fields(string(sent))
}

func (r rig) problemCode() string { return problem.From(r.pool.State().Problem, problem.Kind{}).Code }

func TestFaultedServerIsKilledOnlyOnceItHasNoClientsAndNoTime(t *testing.T) {
	r := newRig(t)
	r.reply("get_server_status", stateFault)
	assert.NotContains(t, r.mustPoll(), "get_client_list", "it may still recover")
	assert.Equal(t, problem.MPSServerFault.Code, r.problemCode())

	r.pool.state.FaultedAt = time.Now().Add(-2 * recoveryTimeout)
	r.reply("get_client_list", "4711")
	assert.Contains(t, r.mustPoll(), "get_client_list")
	r.reply("get_client_list", "Server not found")
	_, err := r.poll(t.Context())
	require.ErrorContains(t, err, "no list of processes", "an error is no evidence")
	require.True(t, r.server.Alive())

	r.reply("get_client_list", "")
	r.mustPoll()
	assert.True(t, r.server.Wait(t.Context()))
}

func TestServerThatRecoversIsKept(t *testing.T) {
	r := newRig(t)
	r.reply("get_server_status", stateFault)
	r.mustPoll()
	r.reply("get_server_status", stateActive)
	r.mustPoll()
	assert.Equal(t, State{Server: r.server, ServerUID: uint32(os.Geteuid()), Faults: 1}, r.pool.State())
}

func TestOnlyAnIdleServerMakesWayForAnotherUser(t *testing.T) {
	r := newRig(t)
	r.pool.wanted = []uint32{uint32(os.Geteuid()) + 1}
	r.reply("get_client_list", "4711")
	assert.NotContains(t, r.mustPoll(), "shutdown_server")

	r.reply("get_client_list", "")
	r.pool.state.MultiUser = true
	assert.NotContains(t, r.mustPoll(), "shutdown_server")
	r.pool.state.MultiUser = false
	assert.Contains(t, r.mustPoll(), "shutdown_server")
	assert.NotContains(t, r.mustPoll(), "shutdown_server", "it has been told")
}

func TestServerThatFailsIsStartedAgainAfterABackoff(t *testing.T) {
	r := newRig(t)
	r.pool.Dir = filepath.Join(r.dir, "pools", "shared")
	require.NoError(t, os.MkdirAll(filepath.Dir(r.pool.LogPath()), 0o755))
	r.reply("get_server_list", "")
	assert.Contains(t, r.mustPoll(), "start_server")

	require.NoError(t, os.WriteFile(r.pool.LogPath(), []byte(failedStart), 0o644))
	r.backoff = maxBackoff
	assert.NotContains(t, r.mustPoll(), "start_server")
	assert.Equal(t, problem.MPSServerFails.Code, r.problemCode())
	r.pool.Retry()
	assert.Contains(t, r.mustPoll(), "start_server")
}

func TestServersThatFailOneAfterAnotherAreReported(t *testing.T) {
	r := newRig(t)
	r.pool.Dir = filepath.Join(r.dir, "pools", "shared")
	r.pool.state.Server = proc.ID{PID: r.server.PID, Start: r.server.Start - 1}
	require.NoError(t, os.MkdirAll(filepath.Dir(r.pool.LogPath()), 0o755))
	r.reply("get_server_status", "INITIALIZING")
	r.mustPoll()
	r.mustPoll()
	require.NoError(t, r.pool.State().Problem)

	require.NoError(t, os.WriteFile(r.pool.LogPath(), []byte(failedStart), 0o644))
	r.reply("get_server_list", fmt.Sprint(startProcess(t).PID))
	r.mustPoll()
	assert.Equal(t, problem.MPSServerFails.Code, r.problemCode())
	assert.Zero(t, r.pool.State().Server)
}

func TestClientOfAServerThatNoPollHasFoundIsTerminated(t *testing.T) {
	r := newRig(t)
	r.reply("terminate_client", "0")
	for _, stale := range []proc.ID{{}, {PID: os.Getpid(), Start: 1}} {
		r.pool.state.Server = stale
		require.NoError(t, r.pool.terminate(t.Context(), r.ctl, 4711))
		sent, err := os.ReadFile(filepath.Join(r.dir, "arguments"))
		require.NoError(t, err)
		assert.Equal(t, fmt.Sprintln(r.server.PID, 4711), string(sent))
	}
}

func TestRemovedSocketClosesThePoolAndKillsNothing(t *testing.T) {
	r := newRig(t)
	require.NoError(t, os.RemoveAll(r.pool.pipeDir()))
	assert.Equal(t, []string{"get_server_list", "get_server_status"}, r.mustPoll())
	assert.Equal(t, problem.MPSNotReady.Code, r.problemCode())
	assert.True(t, r.server.Alive())
}

func TestOnlyOurServersWithNoDaemonAreOrphans(t *testing.T) {
	process := func(pid, session int, dir string) driver.MPSProcess {
		return driver.MPSProcess{Info: proc.Info{ID: proc.ID{PID: pid}, Session: session}, PoolDir: dir, Env: map[string]string{envGPUs: "a,b"}}
	}
	found, orphans := classify([]driver.MPSProcess{
		process(2, 1, "/pools/live"), process(1, 1, "/pools/live"), process(4, 3, "/pools/dead"), process(6, 5, "/trial/dead"),
	}, "/pools", func(p proc.Info) bool { return p.Session == p.PID })
	assert.Equal(t, []Found{{Spec: Spec{Dir: "/pools/live", GPUs: []string{"a", "b"}}, daemon: proc.ID{PID: 1}}}, found)
	assert.Equal(t, []proc.ID{{PID: 4}}, orphans)
}
