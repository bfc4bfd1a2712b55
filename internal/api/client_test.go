package api

import (
	"fmt"
	"iter"
	"net"
	"net/http"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// serve answers each call on a socket, and counts them from 1.
func serve(t *testing.T, socket string, answer func(call int32, w http.ResponseWriter, r *http.Request)) (*http.Server, *atomic.Int32) {
	t.Helper()
	listener, err := net.Listen("unix", socket)
	require.NoError(t, err)
	calls := new(atomic.Int32)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { answer(calls.Add(1), w, r) })}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return server, calls
}

func TestACallThatIsDroppedIsMadeAgain(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	_, calls := serve(t, socket, func(call int32, w http.ResponseWriter, _ *http.Request) {
		if call != 2 {
			panic(http.ErrAbortHandler)
		}
		fmt.Fprint(w, `{"drained": true}`)
	})

	status, err := NewClient(socket).Status(t.Context())
	require.NoError(t, err)
	require.True(t, status.Drained)
	require.True(t, IsUnreachable(NewClient(socket).Session(t.Context(), Runtime{})))
	require.EqualValues(t, 3, calls.Load(), "a session is never tried again")
}

func TestAGrantFromTheFirstReleaseHasItsGPUs(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	serve(t, socket, func(_ int32, w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"grant": {"edits": {"env": ["MPSHARE_GRANTED_GPUS=GPU-a,GPU-b"]}}}`)
	})
	grant, err := NewClient(socket).Book(t.Context(), BookRequest{})
	require.NoError(t, err)
	require.Equal(t, []string{"GPU-a", "GPU-b"}, grant.GPUs)
}

// watch returns a function that gives the next status's version, or the next error's text.
func watch(t *testing.T, socket string) func() string {
	t.Helper()
	next, stop := iter.Pull2(NewClient(socket).Watch(t.Context()))
	t.Cleanup(stop)
	return func() string {
		status, err, _ := next()
		if err != nil {
			require.True(t, IsUnreachable(err), err)
			return err.Error()
		}
		return status.Version
	}
}

func TestWatchOutlastsAnAbsentAndAFrozenMpsd(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	next := watch(t, socket)
	require.Contains(t, next(), "mpsd is not running")

	server, _ := serve(t, socket, func(_ int32, w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "{\"version\":\"watch=%s\"}\n\n\n{\"version\":\"second\"}\n", r.FormValue("watch"))
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	require.Equal(t, "watch=true", next())
	require.Equal(t, "second", next())
	require.Contains(t, next(), "mpsd did not answer in time")
	require.Equal(t, "watch=true", next())
	require.Equal(t, "second", next())

	require.NoError(t, server.Close())
	require.Contains(t, next(), "mpsd is not running")
}

func TestWatchPollsAnMpsdThatAnswersOnce(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	serve(t, socket, func(call int32, w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, "{\"version\":\"%d\"}\n", call/3)
	})
	next := watch(t, socket)
	require.Equal(t, "0", next())
	require.Equal(t, "1", next(), "neither a repeat nor an error comes between")
}
