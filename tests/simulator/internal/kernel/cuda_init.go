package kernel

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

// unset stands for a CUDA_VISIBLE_DEVICES that is absent: an empty one hides every GPU.
const unset = "*"

func (k *kernel) cudaInit(s *session, args wire.Words) (wire.Words, *wire.Error) {
	role, ticketText, nodes := args.At(0), args.At(1), args.At(2)
	visible, order, percentage, limits := args.At(3), args.At(4), args.At(5), args.At(6)
	if err := k.driverError(); err != nil {
		return nil, err
	}
	gpus := k.detected().GPUs().where(func(d *Device) bool { return opened(nodes, d) && !k.staged(gpuLost, d) })
	if order != "PCI_BUS_ID" {
		slices.SortStableFunc(gpus, func(a, b *Device) int { return b.cores() - a.cores() })
	}
	if role == asGraphics {
		visible = unset
	}
	if ticketText == "" {
		return nil, s.open(role, selected(gpus, visible))
	}

	var ticket wire.Ticket
	if err := json.Unmarshal([]byte(ticketText), &ticket); err != nil {
		return nil, wire.Errorf(cudaConnectionFailed, "unreadable ticket: %v", err)
	}
	server := k.serverWithPID(ticket.Server)
	if server == nil {
		return nil, wire.Errorf(cudaConnectionFailed, "the MPS server has gone")
	}
	if err := k.awaitUnwedged(s, server, wedgedAtConnect); err != nil {
		return nil, err
	}
	if k.faulted(server) {
		return nil, wire.Errorf(cudaServerNotReady, "the MPS server is handling a fatal GPU error")
	}
	served := server.gpus()
	gpus = gpus.where(func(d *Device) bool { return slices.Contains(served, d) })
	if err := s.open(asMPS, selected(gpus, visible)); err != nil {
		return nil, err
	}
	s.server = server
	s.copyDescriptors(args.At(7))
	s.limitSMs(ticket.Percentage, percentage)
	k.limitMemory(s, ticket.MiB, limits)
	server.logf("Status of client {%d, 1} is ACTIVE", s.PID)
	return nil, nil
}

func (k *kernel) driverError() *wire.Error {
	switch {
	case k.staged(versionMismatch):
		return wire.Errorf(cudaDriverMismatch, "system has unsupported display driver / cuda driver combination")
	case k.staged(notLoaded):
		return errNoDevice
	}
	return nil
}

// opened reports whether a list of MAJOR:MINOR has every node that the device needs.
func opened(list string, d *Device) bool {
	return !slices.ContainsFunc(append(d.Nodes(), ControlNodes()[:2]...), func(n DeviceNode) bool {
		return !slices.Contains(strings.Fields(list), fmt.Sprintf("%d:%d", n.Major, n.Minor))
	})
}

// selected applies CUDA_VISIBLE_DEVICES, which ends at its first bad entry.
// A process that can see any MIG device sees the first alone.
func selected(gpus Hardware, visible string) Hardware {
	chosen := gpus
	if visible != unset {
		chosen = nil
		for name := range strings.SplitSeq(visible, ",") {
			d := gpus.named(strings.TrimSpace(name))
			if d == nil || slices.Contains(chosen, d) {
				break
			}
			chosen = append(chosen, d)
		}
	}
	if i := slices.IndexFunc(chosen, func(d *Device) bool { return d.IsMIG() }); i >= 0 {
		return chosen[i : i+1]
	}
	return chosen
}

func (s *session) open(role string, gpus Hardware) *wire.Error {
	if len(gpus) == 0 {
		return errNoDevice
	}
	s.role = role
	for _, d := range gpus {
		s.views = append(s.views, &view{owner: s, gpu: d, sms: d.SMs, limit: unlimited})
	}
	return nil
}
