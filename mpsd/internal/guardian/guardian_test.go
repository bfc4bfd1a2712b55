package guardian

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/proc"
)

// In these tests /dev/full stands for the GPU, and the test's own process for MPS.
var testFilter = filter{devicePrefix: "/dev/full", peerPrefix: "guardian.test"}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// startClient runs a script that has the GPU as descriptor 3, then these files. It goes on when its input is closed.
func startClient(t *testing.T, script string, files ...*os.File) (id proc.ID, goOn func()) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sh", "-c", "read line; "+script)
	cmd.ExtraFiles = append([]*os.File{must(os.Open("/dev/full"))}, files...)
	input := must(cmd.StdinPipe())
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	for _, file := range cmd.ExtraFiles {
		require.NoError(t, file.Close())
	}
	return must(proc.Find(cmd.Process.Pid)).ID, func() { _ = input.Close() }
}

// heldDevices counts this process's descriptors of the GPU.
func heldDevices() (count int) {
	for _, link := range must(proc.Handle{ID: proc.ID{PID: os.Getpid()}}.Descriptors()) {
		if link == testFilter.devicePrefix {
			count++
		}
	}
	return count
}

func await(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, time.Minute, time.Millisecond)
}

// session is mpsd's side of a guardian that runs in this process.
type session struct {
	requests *io.PipeWriter
	reports  *json.Decoder
	retire   func()
	done     chan struct{}
}

func startGuardian(t *testing.T, hold time.Duration) *session {
	in, requests := io.Pipe()
	reports, out := io.Pipe()
	retired, retire := context.WithCancel(t.Context())
	s := &session{requests, json.NewDecoder(reports), retire, make(chan struct{})}
	go func() {
		serve(retired, hold, testFilter, in, out)
		close(s.done)
	}()
	return s
}

func (s *session) guard(t *testing.T, clients ...proc.ID) {
	require.NoError(t, json.NewEncoder(s.requests).Encode(request{1, clients}))
}

func (s *session) awaitReport(t *testing.T, matches func(report) bool) {
	for {
		var r report
		require.NoError(t, s.reports.Decode(&r))
		require.Empty(t, r.Error)
		if matches(r) {
			return
		}
	}
}

func (s *session) guardAndWait(t *testing.T, clients ...proc.ID) {
	s.guard(t, clients...)
	s.awaitReport(t, func(r report) bool { return r.Serial == 1 && r.Pending == 0 })
}

func TestOnlyTheGPUAndMPSAreCopied(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	listener := must(net.ListenUnix("unix", &net.UnixAddr{Name: path}))
	defer listener.Close()
	tcp := must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	defer tcp.Close()
	toMPS := must(net.DialUnix("unix", nil, &net.UnixAddr{Name: path}))
	defer toMPS.Close()
	id, goOn := startClient(t, "", must(toMPS.File()), must(listener.File()), must(tcp.File()), must(os.Create(path+".lock")))
	defer goOn()
	client := must(id.Open())
	defer client.Close()
	copied := func(f filter) (links []string) {
		copies := must(f.copyFrom(client))
		defer closeAll(copies)
		for _, fd := range copies {
			links = append(links, must(os.Readlink("/proc/self/fd/"+strconv.Itoa(fd))))
		}
		return links
	}
	links := must(client.Descriptors())
	assert.ElementsMatch(t, []string{links[3], links[4]}, copied(testFilter))
	assert.Equal(t, []string{links[3]}, copied(filter{testFilter.devicePrefix, "another-program"}))

	copies, err := filter{path + ".lock", "another-program"}.copyFrom(client)
	assert.Empty(t, copies)
	assert.ErrorIs(t, err, errNoDescriptors, "a file that is named like a device")
}

func TestOneClientGetsOnlySoManyCopies(t *testing.T) {
	var files []*os.File
	for range maxCopies {
		files = append(files, must(os.Open("/dev/full")))
	}
	id, goOn := startClient(t, "", files...)
	defer goOn()
	client := must(id.Open())
	defer client.Close()
	copies := must(testFilter.copyFrom(client))
	defer closeAll(copies)
	assert.Len(t, copies, maxCopies)
}

func TestWhichEndsAreHeld(t *testing.T) {
	for script, held := range map[string]bool{
		"kill -SEGV $$": true, "exit 1": true, "exec sleep 600 3<&-": true, "exit 0": false,
	} {
		t.Run(script, func(t *testing.T) {
			s := startGuardian(t, time.Hour)
			id, goOn := startClient(t, script)
			s.guardAndWait(t, id)
			require.Positive(t, heldDevices())
			goOn()
			if held {
				s.awaitReport(t, func(r report) bool { return slices.Contains(r.Dead, id) })
				require.Never(t, func() bool { return heldDevices() == 0 }, 4*parentGrace, time.Millisecond)
				s.guard(t)
			}
			await(t, func() bool { return heldDevices() == 0 })
			require.NoError(t, s.requests.Close())
			<-s.done
		})
	}
}

func TestAGuardianOutlastsMpsdByItsLastClientsHold(t *testing.T) {
	const hold = 200 * time.Millisecond
	s := startGuardian(t, hold)
	id, _ := startClient(t, "")
	s.guardAndWait(t, id)
	require.NoError(t, s.requests.Close())
	killedAt := time.Now()
	require.NoError(t, id.Signal(unix.SIGKILL))
	<-s.done
	assert.GreaterOrEqual(t, time.Since(killedAt), hold)
	assert.Zero(t, heldDevices())
}

func TestARetiredGuardianKeepsOnlyTheDead(t *testing.T) {
	s := startGuardian(t, time.Second)
	living, goOn := startClient(t, "")
	defer goOn()
	dead, _ := startClient(t, "")
	s.guardAndWait(t, living, dead)
	killedAt := time.Now()
	require.NoError(t, dead.Signal(unix.SIGKILL))
	dead.Wait(t.Context())
	s.retire()
	<-s.done
	assert.GreaterOrEqual(t, time.Since(killedAt), time.Second)
	await(t, func() bool { return heldDevices() == 0 })
}

func TestWhatAClientClosesIsNotKept(t *testing.T) {
	s := startGuardian(t, 0)
	id, goOn := startClient(t, "exec sleep 600 4<&-", must(os.Open("/dev/full")))
	s.guardAndWait(t, id)
	require.GreaterOrEqual(t, heldDevices(), 2)
	goOn()
	await(t, func() bool { return heldDevices() == 1 })
	s.retire()
	<-s.done
}
