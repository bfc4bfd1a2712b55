// Package plugin is the containerd NRI plugin. It passes an annotated pod's
// request to mpsd and the grant to containerd, and refuses rather than let such
// a container start without its share. It stores nothing, and leaves every
// other container alone.
package plugin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	nri "github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	// name is what a pod's required-plugins annotation lists.
	name = "mpshare"
	// index puts the plugin late among others, so that it sees what they have added.
	index = "90"
	// Pods that start while the plugin is away must be stopped, so it comes back quickly.
	minReconnect = 20 * time.Millisecond
	maxReconnect = 250 * time.Millisecond
)

var errClosed = errors.New("the runtime closed the connection")

// Options say where the plugin finds mpsd and the runtime.
type Options struct {
	ConfigFile string
	Socket     string
	NRISocket  string
}

// Run serves the runtime until ctx ends, and connects again whenever the runtime has gone away.
func Run(ctx context.Context, options Options, log logrus.FieldLogger) error {
	skip := newSkipList(options.ConfigFile, options.Socket, log)
	// A plugin that the runtime launched has one connection, and ends with it.
	launched := os.Getenv(nri.PluginSocketEnvVar) != ""
	// Ready comes before connecting, as containerd's unit may wait for this one.
	// The watchdog catches a plugin that is frozen, or stuck on its config file.
	go service.NotifySystemd(ctx, func() bool { skip.current(); return true })

	client := api.NewClient(options.Socket)
	reporter := &reporter{client: client, skip: skip, log: log, changed: skip.changed}
	var delay time.Duration
	var errs service.ErrorLog
	for wait.Sleep(ctx, delay) {
		h := &handler{client: client, skip: skip, reporter: reporter, log: log, breaker: newBreaker()}
		err := h.serve(ctx, options.NRISocket, launched)
		if ctx.Err() != nil {
			break
		} else if launched {
			return err
		}
		if h.connected.Load() {
			delay, errs = 0, service.ErrorLog{}
		}
		delay = min(max(2*delay, minReconnect), maxReconnect)
		errs.Warn(log, err, "not connected to the runtime; if this lasts, run `mpshare doctor`")
	}
	return nil
}

// serve lasts for one connection to the runtime, and says why it ended.
func (h *handler) serve(ctx context.Context, socket string, launched bool) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	h.ctx = ctx
	options := []stub.Option{stub.WithOnClose(func() { cancel(errClosed) })}
	if launched {
		h.runtimePID = os.Getppid()
	} else {
		options = append(options,
			stub.WithPluginName(name), stub.WithPluginIdx(index), stub.WithSocketPath(socket), stub.WithDialer(h.dial))
	}
	connection, err := stub.New(h, options...)
	if err != nil {
		return fmt.Errorf("set up the NRI plugin: %w", err)
	}
	return runStub(ctx, connection)
}

// dial connects to the runtime, and notes its pid.
func (h *handler) dial(socket string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(h.ctx, "unix", socket)
	if err == nil {
		peer, _ := proc.Peer(conn) // Without it, reportExited says what is lost.
		h.runtimePID = int(peer.Pid)
	}
	return conn, err
}

// runStub keeps a connection until ctx ends. It doesn't wait on Start without limit,
// as that never returns if the runtime dies in the middle of the handshake.
func runStub(ctx context.Context, connection stub.Stub) error {
	started := make(chan error, 1)
	go func() {
		err := connection.Start(ctx)
		started <- err
		if err == nil {
			<-ctx.Done()
			connection.Stop()
		}
	}()
	select {
	case err := <-started:
		if err != nil {
			return err
		}
		<-ctx.Done()
	case <-time.After(stub.DefaultRegistrationTimeout):
		return errors.New("the runtime did not finish NRI's handshake")
	case <-ctx.Done():
	}
	return context.Cause(ctx)
}
