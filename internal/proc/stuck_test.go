package proc

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestACallThatBlocksKeepsOneThreadAndHoldsUpNoOtherProcess(t *testing.T) {
	var c calls
	var began atomic.Int32
	unblock := make(chan struct{})
	var callers sync.WaitGroup
	for range 200 {
		callers.Go(func() {
			_, err := within(&c, 1, func() (bool, error) {
				began.Add(1)
				<-unblock
				return true, nil
			})
			assert.ErrorIs(t, err, ErrStuck)
		})
	}
	callers.Wait()
	assert.EqualValues(t, 1, began.Load())
	assert.EqualValues(t, 1, c.stuck.Load())
	answers := func(pid int) bool {
		answered, _ := within(&c, pid, func() (bool, error) { return true, nil })
		return answered
	}
	assert.False(t, answers(1))
	assert.True(t, answers(2))

	close(unblock)
	require.Eventually(t, func() bool { return answers(1) && c.stuck.Load() == 0 }, time.Minute, time.Millisecond)
}

func TestKillWaitsForAProcessThatIsStuck(t *testing.T) {
	id, unblock := sleeper(t, nil), make(chan bool)
	_, err := within(&statCalls, id.PID, func() (bool, error) { return <-unblock, nil })
	require.ErrorIs(t, err, ErrStuck)

	killed := make(chan error)
	go func() { killed <- id.Kill(t.Context()) }()
	brief, cancel := context.WithTimeout(t.Context(), pollInterval)
	defer cancel()
	require.ErrorIs(t, id.Kill(brief), ErrStuck)
	require.Error(t, brief.Err(), "it gave up early")

	close(unblock)
	require.NoError(t, <-killed)
	assert.True(t, id.Wait(t.Context()))
}

func TestWriteStderrDoesNotWaitForAFullPipe(t *testing.T) {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	defer writer.Close()
	capacity, err := unix.FcntlInt(writer.Fd(), unix.F_GETPIPE_SZ, 0)
	require.NoError(t, err)
	_, err = writer.Write(make([]byte, capacity))
	require.NoError(t, err)
	assert.False(t, sleeper(t, writer).WriteStderr("why"))
}
