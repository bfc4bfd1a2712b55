package gpu

import (
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Xid is an error that the driver reported for a card.
type Xid struct {
	Card string
	Code uint64
	// Affected has the MIG devices of the one GPU instance that had the error, or else the card.
	Affected []string
}

// These follow the immediate action that NVIDIA's Xid catalogue gives for each code.
var (
	restartProgram = []uint64{
		8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 94,
		96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 126, 127, 128, 129, 130, 131, 132, 133, 134, 135, 139,
	}
	noAction = []uint64{14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
	// notices go with another Xid, or are about power smoothing.
	notices = []uint64{45, 154, 162, 163, 164, 165}
)

// Critical reports whether the GPU needs an operator before it takes new shares. A code that is not known does.
func (x Xid) Critical() bool {
	return !slices.Contains(slices.Concat(restartProgram, noAction, notices), x.Code)
}

func (l *Library) watch(card string, handle nvml.Device) {
	l.mu.Lock()
	events, watched := l.events, l.watched[card]
	l.mu.Unlock()
	if events == nil || watched {
		return
	}
	ret := handle.RegisterEvents(nvml.EventTypeXidCriticalError, events)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watched[card] = ret == nvml.SUCCESS || ret == nvml.ERROR_NOT_SUPPORTED
}

// Xids returns the errors reported since the last call.
func (l *Library) Xids() []Xid {
	events, _ := within(&l.deadlines, wholeDriver, l.takeEvents) // The next survey says that the driver hangs.
	l.mu.Lock()
	defer l.mu.Unlock()
	var xids []Xid
	for _, event := range events {
		for uuid, device := range l.devices {
			if device.handle != event.Device { // A failed card may not answer when asked for its UUID.
				continue
			}
			affected := l.instances[uuid][event.GpuInstanceId]
			if affected == nil { // An error of the whole card has an id that no instance has.
				affected = []string{uuid}
			}
			xids = append(xids, Xid{Card: uuid, Code: event.EventData, Affected: affected})
		}
	}
	return xids
}

func (l *Library) takeEvents() (taken []nvml.EventData, _ error) {
	const most = 256 // A failing card can report without end.
	l.mu.Lock()
	events := l.events
	l.mu.Unlock()
	for events != nil && len(taken) < most {
		event, ret := events.Wait(0)
		if ret != nvml.SUCCESS {
			break
		}
		taken = append(taken, event)
	}
	return taken, nil
}
