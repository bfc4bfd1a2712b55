package kernel

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

// serverState is a session that is an MPS server.
type serverState struct {
	// pendingLog are lines for the server's log.
	pendingLog wire.Words
	// stuck is a staged fault that no client's exit will clear.
	stuck bool
	// wedgedAt is the step at which new clients hang, if they do.
	wedgedAt string
}

// The values of the fault server-wedged.
const (
	wedgedAtConnect = "connect"
	wedgedAtContext = "context"
)

func (k *kernel) awaitUnwedged(client, server *session, step string) *wire.Error {
	if server == nil || server.wedgedAt != step {
		return nil
	}
	if !k.wait(client, forever, func() bool { return server.gone || server.wedgedAt != step }) || server.gone {
		return wire.Errorf(cudaRPCFailure, "the MPS server has gone")
	}
	return nil
}

func (s *session) logf(format string, args ...any) {
	s.pendingLog = append(s.pendingLog, fmt.Sprintf(format, args...))
}

func (s *session) gpus() Hardware {
	var gpus Hardware
	for _, v := range s.views {
		gpus = append(gpus, v.gpu)
	}
	return gpus
}

func (s *session) contexts() []*view {
	return slices.DeleteFunc(slices.Clone(s.views), func(v *view) bool { return v.used == 0 })
}

func (k *kernel) serverWithPID(pid int) *session {
	for _, s := range k.sessions {
		if s.role == asServer && s.PID == pid {
			return s
		}
	}
	return nil
}

func (k *kernel) clientsOf(server *session) []*session {
	return slices.DeleteFunc(slices.Clone(k.sessions), func(s *session) bool { return s.server != server })
}

func (k *kernel) faulted(server *session) bool {
	return server.stuck || slices.ContainsFunc(k.clientsOf(server), func(s *session) bool { return s.failure != nil })
}

// serverSilent tells a new server whether to exit before it has logged anything.
func (k *kernel) serverSilent(_ *session, args wire.Words) (wire.Words, *wire.Error) {
	return wire.Numbers(boolToInt(k.staged(serverSilent, selected(k.detected().GPUs(), args.At(0))...))), nil
}

func (k *kernel) serverInit(s *session, args wire.Words) (wire.Words, *wire.Error) {
	if err := k.driverError(); err != nil {
		return nil, err
	}
	gpus := selected(k.detected().GPUs(), args.At(0))
	s.role = asCompute // It holds the driver while it starts, too.
	if f, ok := k.fault(serverSlow, gpus...); ok {
		delay, _ := time.ParseDuration(f.Value)
		k.wait(s, delay, func() bool { return !k.staged(serverSlow, gpus...) })
	}
	if !k.wait(s, forever, func() bool { return !k.staged(serverHangs, gpus...) }) {
		return nil, errNoDevice
	}
	if err := k.startServer(s, gpus); err != nil {
		k.release(s)
		return nil, err
	}
	return nil, nil
}

func (k *kernel) startServer(s *session, gpus Hardware) *wire.Error {
	if f, ok := k.fault(serverFails, gpus...); ok {
		return wire.Errorf(cudaUnknown, "%s", cmp.Or(f.Value, "initialization error"))
	}
	if len(gpus) > 0 && k.staged(gpuLost, gpus...) {
		return wire.Errorf(cudaUnknown, "unknown error")
	}
	modern := gpus.where(func(d *Device) bool { return d.capability() >= 70 })
	if len(modern) == 0 && len(gpus) > 0 {
		return wire.Errorf(cudaUnknown, "operation not supported")
	}
	for _, d := range gpus {
		if !slices.Contains(modern, d) {
			s.logf("Pre-Volta device (uuid %s) is filtered out by this Volta MPS server.", d.UUID)
		}
	}
	if err := s.open(asServer, modern); err != nil {
		return err
	}
	for i, v := range s.views {
		s.logf("Creating server context on device %d (%s)", i, v.gpu.Model)
		if err := k.createContext(v, serverBytes); err != nil {
			return err
		}
	}
	return nil
}

func (k *kernel) serverLog(s *session, _ wire.Words) (wire.Words, *wire.Error) {
	k.wait(s, forever, func() bool { return len(s.pendingLog) > 0 })
	lines := s.pendingLog
	s.pendingLog = nil
	return lines, nil
}

func (k *kernel) serverReport(_ *session, args wire.Words) (wire.Words, *wire.Error) {
	server := k.serverWithPID(args.Int(0))
	if server == nil {
		return nil, wire.Errorf(refused, "no such server")
	}
	report := wire.Server{Faulted: k.faulted(server)}
	for _, s := range k.clientsOf(server) {
		client := wire.Client{PID: s.PID}
		for _, c := range s.contexts() {
			client.GPUs = append(client.GPUs, c.gpu.UUID)
		}
		report.Clients = append(report.Clients, client)
	}
	return wire.Words{wire.JSON(report)}, nil
}

func (k *kernel) terminate(_ *session, args wire.Words) (wire.Words, *wire.Error) {
	for _, s := range k.sessions {
		if !s.gone && s.server != nil && s.server.PID == args.Int(0) && s.PID == args.Int(1) {
			s.server.logf("Status of client {%d, 1} is INACTIVE", s.PID)
			s.end(wire.Errorf(cudaTerminated, "the MPS server has terminated this client"))
			return nil, nil
		}
	}
	return nil, wire.Errorf(refused, "no such client")
}

// detach takes a client off its server. One that is torn down while its work runs faults its GPU.
func (k *kernel) detach(client *session) {
	server := client.server
	client.server = nil
	for _, c := range client.contexts() {
		if c.runsAt(time.Now()) && client.failure == nil {
			server.logf("Client process %d encountered a fatal GPU error.", client.PID)
			k.raise(xidStoppedProcessing, c.gpu)
			k.faultServer(server, c.gpu)
		}
	}
	server.logf("Client %d disconnected", client.PID)
}

// faultServer fails a server's clients on a GPU, and on the GPUs that they link to it.
// It reports whether there were any.
func (k *kernel) faultServer(server *session, d *Device) bool {
	server.logf("Server is handling a fatal GPU error.")
	k.serverFaults++
	hit := false
	for reached := (Hardware{d}); len(reached) > 0; reached = reached[1:] {
		for _, c := range k.contextsOn(reached[0]) {
			if c.owner.server != server {
				continue
			}
			hit = true
			if c.owner.failure == nil {
				c.owner.failure = wire.Errorf(cudaLaunchFailed, "a fatal fault hit this client's GPU")
				for _, linked := range c.owner.contexts() {
					reached = append(reached, linked.gpu)
				}
			}
		}
	}
	return hit
}
