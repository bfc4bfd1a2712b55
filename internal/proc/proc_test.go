package proc

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func sleeper(t *testing.T, stderr *os.File) ID {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sleep", "600")
	cmd.Stderr = stderr
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	info, err := Find(cmd.Process.Pid)
	require.NoError(t, err)
	return info.ID
}

func TestAProcessCannotLieThroughItsName(t *testing.T) {
	before, err := Find(os.Getpid())
	require.NoError(t, err)
	require.Equal(t, os.Getppid(), before.Parent)
	for _, name := range []string{"a) Z 1 (b", "x\n) ", ")", before.Name} {
		require.NoError(t, os.WriteFile("/proc/self/comm", []byte(name), 0))
		info, err := Find(os.Getpid())
		require.NoError(t, err)
		assert.Equal(t, Info{before.ID, name, before.Parent, before.Session}, info)
	}
}

func TestAReusedPIDIsAnotherProcess(t *testing.T) {
	current := sleeper(t, os.Stderr)
	earlier := ID{current.PID, current.Start - 1}
	assert.False(t, earlier.Alive())
	require.ErrorIs(t, earlier.Signal(os.Kill), os.ErrProcessDone)
	assert.True(t, earlier.Wait(t.Context()))
	assert.True(t, current.Alive())
	assert.ErrorIs(t, ID{}.Signal(os.Kill), os.ErrProcessDone, "pid 0 would mean our own group")
}

func TestWaitEndsWithTheProcessOrTheContext(t *testing.T) {
	id := sleeper(t, os.Stderr)
	ctx, cancel := context.WithCancel(t.Context())
	cancelled, ended := make(chan bool), make(chan bool)
	go func() { cancelled <- id.Wait(ctx) }()
	go func() { ended <- id.Wait(t.Context()) }()
	cancel()
	assert.False(t, <-cancelled)
	require.NoError(t, id.Signal(os.Kill))
	assert.True(t, <-ended, "although nobody has reaped it")
}

func TestWriteStderrWritesToAPipeButNeverAFile(t *testing.T) {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	piped := sleeper(t, writer)
	require.NoError(t, writer.Close())
	require.True(t, piped.WriteStderr("why\x1b"))
	require.NoError(t, piped.Signal(os.Kill))
	said, err := io.ReadAll(reader)
	require.NoError(t, err)
	assert.Equal(t, "why\\x1b\n", string(said))

	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	require.NoError(t, err)
	defer file.Close()
	assert.False(t, sleeper(t, file).WriteStderr("why"))
}

func TestCgroupUnderV1AndV2(t *testing.T) {
	for name, tc := range map[string]struct{ listing, want string }{
		"v2":     {"0::/kubepods.slice/cri-containerd-abc.scope\n", "/kubepods.slice/cri-containerd-abc.scope"},
		"v1":     {"9:name=systemd:/x\n8:pids:/k8s.io/abc\n", "/k8s.io/abc"},
		"hybrid": {"0::/\n8:cpu,pids:/k8s.io/abc\n", "/k8s.io/abc"},
		"colons": {"0::/system.slice/a.slice:cri-containerd:abc\n", "/system.slice/a.slice:cri-containerd:abc"},
		"none":   {"", ""},
	} {
		assert.Equal(t, tc.want, cgroupIn(tc.listing), name)
	}
}
