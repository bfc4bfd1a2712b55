package kernel

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"mpshare.dev/mpshare/tests/simulator"
	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

// README.md says what each fault does.
const (
	serverFails          = "server-fails"
	serverSilent         = "server-silent"
	serverHangs          = "server-hangs"
	serverSlow           = "server-slow"
	serverFault          = "server-fault"
	serverWedged         = "server-wedged"
	gpuLost              = "gpu-lost"
	xidRaised            = "xid"
	notLoaded            = "not-loaded"
	versionMismatch      = "version-mismatch"
	noDevice             = "no-device"
	processMemoryUnknown = "process-memory-unknown"
	memoryUnsupported    = "memory-unsupported"
	modeRefused          = "mode-refused"
	modeReset            = "mode-reset"
	nvmlHangs            = "nvml-hangs"
	processListFails     = "process-list-fails"
)

// FaultNames lists the faults that can be staged.
func FaultNames() []string {
	return []string{
		serverFails, serverSilent, serverHangs, serverSlow, serverFault, serverWedged, gpuLost, xidRaised,
		notLoaded, versionMismatch, noDevice, processMemoryUnknown, memoryUnsupported, modeRefused, modeReset,
		nvmlHangs, processListFails,
	}
}

const (
	xidPageFault         = 31
	xidStoppedProcessing = 43
	xidClassError        = 69
	xidOffTheBus         = 79
)

// fault finds the latest fault of that name that is on every GPU, or on one of these.
func (k *kernel) fault(name string, devices ...*Device) (simulator.Fault, bool) {
	for _, f := range slices.Backward(k.faults) {
		covered := func(d *Device) bool { return f.GPU == d.UUID || f.GPU == d.card.UUID }
		if f.Name == name && (f.GPU == "" || slices.ContainsFunc(devices, covered)) {
			return f, true
		}
	}
	return simulator.Fault{}, false
}

func (k *kernel) staged(name string, devices ...*Device) bool {
	_, ok := k.fault(name, devices...)
	return ok
}

func checkFaultName(name string) *wire.Error {
	if !slices.Contains(FaultNames(), name) {
		return wire.Errorf(refused, "no fault is named %q; there are %s", name, strings.Join(FaultNames(), ", "))
	}
	return nil
}

func checkFault(f simulator.Fault) *wire.Error {
	switch f.Name {
	case serverFails:
		return nil
	case serverSlow:
		if _, err := time.ParseDuration(f.Value); err != nil {
			return wire.Errorf(refused, "%s needs a duration, such as 3s", f.Name)
		}
		return nil
	case serverWedged:
		if f.Value != wedgedAtConnect && f.Value != wedgedAtContext {
			return wire.Errorf(refused, "%s needs the step that hangs: %s or %s", f.Name, wedgedAtConnect, wedgedAtContext)
		}
		return nil
	case xidRaised:
		if n, err := strconv.Atoi(f.Value); err != nil || n < 1 {
			return wire.Errorf(refused, "%s needs a number, such as 48", f.Name)
		}
		return nil
	case notLoaded, versionMismatch, noDevice:
		if f.GPU != "" {
			return wire.Errorf(refused, "%s is a fault of the whole driver; drop --gpu", f.Name)
		}
	}
	if err := checkFaultName(f.Name); err != nil {
		return err
	}
	if f.Value != "" {
		return wire.Errorf(refused, "%s takes no value; name a GPU with --gpu", f.Name)
	}
	return nil
}

func (k *kernel) stage(_ *session, args wire.Words) (wire.Words, *wire.Error) {
	f := simulator.Fault{Name: args.At(0), Value: args.At(1), GPU: args.At(2)}
	if err := checkFault(f); err != nil {
		return nil, err
	}
	targets := k.hardware.cards()
	if f.GPU != "" {
		d := cmp.Or(k.hardware.byUUID(f.GPU), k.hardware.GPUs().named(f.GPU))
		if d == nil {
			return nil, wire.Errorf(refused, "the node file has no GPU %q", f.GPU)
		}
		if f.Name == gpuLost {
			d = d.card
		}
		f.GPU, targets = d.UUID, Hardware{d}
	}
	for _, d := range targets {
		k.trigger(f.Name, args[1:], d)
	}
	if !slices.Contains([]string{xidRaised, serverFault, serverWedged, modeReset}, f.Name) {
		k.faults = append(k.faults, f)
	}
	return nil, nil
}

// trigger applies a fault's immediate effects to a card or a MIG device.
func (k *kernel) trigger(name string, value wire.Words, d *Device) {
	switch name {
	case xidRaised:
		k.raise(value.Int(0), d)
	case serverWedged:
		for _, c := range k.contextsOn(d) {
			c.owner.wedgedAt = value.At(0)
		}
	case modeReset:
		d.mode = modeDefault
	case gpuLost:
		k.raise(xidOffTheBus, d.card)
		fallthrough
	case serverFault:
		for _, c := range k.contextsOn(d) {
			if c.owner.role == asServer {
				hit := k.faultServer(c.owner, c.gpu)
				c.owner.stuck = c.owner.stuck || !hit && name == serverFault
			}
		}
	}
}

func (k *kernel) clear(_ *session, args wire.Words) (wire.Words, *wire.Error) {
	name := args.At(0)
	if err := checkFaultName(name); name != "" && err != nil {
		return nil, err
	}
	k.faults = slices.DeleteFunc(k.faults, func(f simulator.Fault) bool { return name == "" || f.Name == name })
	for _, s := range k.sessions {
		if name == "" || name == serverFault {
			s.stuck = false
		}
		if name == "" || name == serverWedged {
			s.wedgedAt = ""
		}
	}
	return nil, nil
}
