package kernel

import (
	"math"
	"strconv"
	"time"

	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

const (
	cudaInvalidValue      = 1
	cudaOutOfMemory       = 2
	cudaDeviceUnavailable = 46
	cudaNoDevice          = 100
	cudaInvalidDevice     = 101
	cudaInvalidContext    = 201
	cudaLaunchFailed      = 719
	cudaDriverMismatch    = 803
	cudaConnectionFailed  = 805
	cudaRPCFailure        = 806
	cudaServerNotReady    = 807
	cudaMaxClients        = 808
	cudaTerminated        = 810
	cudaUnknown           = 999
)

var errNoDevice = wire.Errorf(cudaNoDevice, "no CUDA-capable device is detected")

const unlimited = math.MaxInt

// cudaState is a session that has called cuInit.
type cudaState struct {
	// views are by CUDA's device number.
	views []*view
	// server is an MPS client's, while it is attached.
	server *session
	// failure is sticky: every later call returns it.
	failure *wire.Error
	ended   bool
}

// view is a GPU as one process sees it. It is a context once it uses memory.
type view struct {
	owner      *session
	gpu        *Device
	sms, limit int
	used       int
	// Its queued work runs from busySince to busyUntil.
	busySince, busyUntil time.Time
	allocations          map[int]int
	lastAddress          int
}

func (v *view) runsAt(t time.Time) bool { return !t.Before(v.busySince) && t.Before(v.busyUntil) }

// footprint is what a context takes of its GPU, and what NVML reports for it.
func (v *view) footprint() int { return v.used + overheadBytes*boolToInt(v.owner.role == asMPS) }

// end takes a client's contexts away and leaves the process alive.
func (s *session) end(cause *wire.Error) {
	s.failure, s.ended, s.views, s.server = cause, true, nil, nil
}

// contextsOn returns the contexts on a device, or on a card's MIG devices.
func (k *kernel) contextsOn(d *Device) []*view {
	var contexts []*view
	for _, s := range k.sessions {
		for _, v := range s.views {
			if v.used > 0 && (v.gpu == d || v.gpu.card == d) {
				contexts = append(contexts, v)
			}
		}
	}
	return contexts
}

func (k *kernel) used(d *Device) int {
	sum := 0
	for _, c := range k.contextsOn(d) {
		sum += c.footprint()
	}
	return sum
}

type viewHandler func(k *kernel, v *view, argument int) (wire.Words, *wire.Error)

func onDevice(handle viewHandler) handler {
	return func(k *kernel, s *session, args wire.Words) (wire.Words, *wire.Error) {
		if s.failure != nil {
			return nil, s.failure
		}
		if n := args.Int(0); n >= 0 && n < len(s.views) {
			return handle(k, s.views[n], args.Int(1))
		}
		return nil, wire.Errorf(cudaInvalidDevice, "there is no device %s; this process sees %d", args.At(0), len(s.views))
	}
}

func inContext(handle viewHandler) handler {
	return onDevice(func(k *kernel, v *view, argument int) (wire.Words, *wire.Error) {
		if v.used == 0 {
			return nil, wire.Errorf(cudaInvalidContext, "the device has no context")
		}
		if k.staged(gpuLost, v.gpu) {
			return nil, wire.Errorf(cudaUnknown, "the GPU has fallen off the bus")
		}
		return handle(k, v, argument)
	})
}

func (k *kernel) cudaCount(s *session, _ wire.Words) (wire.Words, *wire.Error) {
	return wire.Numbers(len(s.views)), s.failure
}

func (k *kernel) hold(s *session, args wire.Words) (wire.Words, *wire.Error) {
	k.wait(s, time.Duration(args.Int(0))*time.Millisecond, func() bool { return s.ended })
	return nil, s.failure
}

func describe(_ *kernel, v *view, _ int) (wire.Words, *wire.Error) {
	return wire.Words{v.gpu.UUID, strconv.Itoa(v.gpu.bytes()), v.gpu.Model}, nil
}

func attribute(_ *kernel, v *view, id int) (wire.Words, *wire.Error) {
	const smCount, computeMode, pciBus, capabilityMajor, capabilityMinor, mpsEnabled = 16, 20, 33, 75, 76, 133
	value, ok := map[int]int{
		smCount:         v.sms,
		computeMode:     v.gpu.mode,
		pciBus:          v.gpu.bus(),
		capabilityMajor: v.gpu.capability() / 10,
		capabilityMinor: v.gpu.capability() % 10,
		mpsEnabled:      boolToInt(v.owner.role == asMPS),
	}[id]
	if !ok {
		return nil, wire.Errorf(cudaInvalidValue, "attribute %d is not simulated", id)
	}
	return wire.Numbers(value), nil
}

func retain(sizes contextSizes) viewHandler {
	return func(k *kernel, v *view, _ int) (wire.Words, *wire.Error) {
		if v.used > 0 {
			return nil, nil
		}
		if err := k.awaitUnwedged(v.owner, v.owner.server, wedgedAtContext); err != nil {
			return nil, err
		}
		return nil, k.createContext(v, sizes.bytes(v.sms))
	}
}

func loadLibraries(k *kernel, v *view, _ int) (wire.Words, *wire.Error) {
	return nil, k.take(v, libraryBytes)
}

func (k *kernel) createContext(v *view, bytes int) *wire.Error {
	clients, others := 0, 0
	for _, c := range k.contextsOn(v.gpu) {
		clients += boolToInt(c.owner.server == v.owner.server)
		others += boolToInt(c.owner.role != asGraphics)
	}
	switch v.owner.role {
	case asMPS:
		if clients >= k.maxClients() {
			return wire.Errorf(cudaMaxClients, "the GPU already has %d clients", clients)
		}
		if v.sms < 2 && v.gpu.SMs > 0 {
			k.raise(xidClassError, v.gpu)
			return wire.Errorf(cudaUnknown, "the thread percentage comes to fewer than two of the GPU's %d SMs", v.gpu.SMs)
		}
	case asCompute, asServer:
		if v.gpu.mode == modeProhibited || v.gpu.mode == modeExclusive && others > 0 {
			return wire.Errorf(cudaDeviceUnavailable, "CUDA-capable device(s) is/are busy or unavailable")
		}
	}
	v.allocations = map[int]int{}
	return k.take(v, bytes)
}

func (k *kernel) maxClients() int {
	if k.driver.Branch() >= 590 {
		return 60
	}
	return 48
}

func (k *kernel) take(v *view, bytes int) *wire.Error {
	if left := v.limit - v.used; bytes > left {
		return wire.Errorf(cudaOutOfMemory, "out of memory: %dMi of the MPS limit of %dMi is left", left/mib, v.limit/mib)
	}
	left := v.gpu.bytes() - k.used(v.gpu)
	if v.used == 0 {
		left -= v.footprint() // A new context's overhead is not in use yet.
	}
	if bytes > left {
		return wire.Errorf(cudaOutOfMemory, "out of memory: %dMi of the GPU is left", left/mib)
	}
	v.used += bytes
	return nil
}

func allocate(k *kernel, v *view, bytes int) (wire.Words, *wire.Error) {
	if bytes <= 0 {
		return nil, wire.Errorf(cudaInvalidValue, "the size is out of range")
	}
	if err := k.take(v, bytes); err != nil {
		return nil, err
	}
	v.lastAddress += mib
	v.allocations[v.lastAddress] = bytes
	return wire.Numbers(v.lastAddress), nil
}

func free(_ *kernel, v *view, address int) (wire.Words, *wire.Error) {
	bytes, ok := v.allocations[address]
	if !ok {
		return nil, wire.Errorf(cudaInvalidValue, "nothing is allocated there")
	}
	delete(v.allocations, address)
	v.used -= bytes
	return nil, nil
}

// memoryInfo gives the whole GPU as the total, whatever the limit.
func memoryInfo(k *kernel, v *view, _ int) (wire.Words, *wire.Error) {
	return wire.Numbers(min(v.limit-v.used, v.gpu.bytes()-k.used(v.gpu)), v.gpu.bytes()), nil
}

// launch tops the queue up to this many milliseconds of work.
func launch(_ *kernel, v *view, milliseconds int) (wire.Words, *wire.Error) {
	now := time.Now()
	if !v.runsAt(now) {
		v.busySince = now
	}
	v.busyUntil = now.Add(time.Duration(milliseconds) * time.Millisecond)
	return nil, nil
}

// synchronize ends the queued work without the wait.
func synchronize(_ *kernel, v *view, _ int) (wire.Words, *wire.Error) {
	if now := time.Now(); v.runsAt(now) {
		v.busyUntil = now
	}
	return nil, nil
}

func releaseContext(_ *kernel, v *view, _ int) (wire.Words, *wire.Error) {
	v.used, v.busyUntil = 0, time.Time{}
	return nil, nil
}

func accessIllegally(k *kernel, v *view, _ int) (wire.Words, *wire.Error) {
	k.raise(xidPageFault, v.gpu)
	if server := v.owner.server; server != nil {
		k.faultServer(server, v.gpu)
	}
	v.owner.failure = wire.Errorf(cudaLaunchFailed, "an illegal memory access was encountered")
	return nil, nil
}
