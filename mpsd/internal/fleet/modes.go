package fleet

import (
	"errors"
	"fmt"
	"time"

	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/mpsd/internal/gpu"
)

// resetShownFor is how long a GPU has a finding after something else changed its compute mode.
const resetShownFor = 10 * time.Minute

// modeState is what is known of the compute mode of a GPU in a pool.
type modeState struct {
	exclusive bool
	// failure is why it is not exclusive, though the config wants that.
	failure error
	// liftFailure is why it is exclusive, though a share needs a server of its own.
	liftFailure error
	// resetAt is when it was last found to have lost the mode.
	resetAt time.Time
}

func (f *Fleet) reconcileMode(uuid string) {
	if f.hasServerOn(uuid) {
		f.liftExclusive(uuid)
	} else {
		f.makeExclusive(uuid)
	}
}

// liftExclusive lets a GPU have several servers.
func (f *Fleet) liftExclusive(uuid string) {
	var now modeState
	mode, err := f.library.Mode(uuid)
	if err != nil && !f.modes[uuid].exclusive {
		return // A missing figure says nothing of the mode.
	}
	if err == nil && mode != gpu.Default {
		err = f.changeMode(uuid, mode, gpu.Default)
	}
	now.exclusive, now.liftFailure = err != nil, err
	f.modes[uuid] = now
}

// makeExclusive sets the exclusive mode, and sets it again if something has reset it. MIG devices refuse, and are shared all the same.
func (f *Fleet) makeExclusive(uuid string) {
	before, log := f.modes[uuid], f.Log.WithField("gpu", uuid)
	now := modeState{resetAt: before.resetAt}
	mode, err := f.library.Mode(uuid)
	if err != nil && before.exclusive {
		return // A missing figure says nothing of the mode.
	}
	saved, changed := f.record().Modes[uuid]
	wasLifted := changed && gpu.Mode(saved) == gpu.Exclusive // The operator had set it.
	if err == nil && mode != gpu.Exclusive && (f.Config.ExclusiveMode || wasLifted) {
		if before.exclusive {
			now.resetAt = time.Now()
			log.Warn("something has reset the compute mode, so it is set again")
		}
		err = f.changeMode(uuid, mode, gpu.Exclusive)
		mode = gpu.Exclusive
	}
	now.exclusive = err == nil && mode == gpu.Exclusive
	if f.Config.ExclusiveMode {
		now.failure = err
	}
	if now.failure != nil && before.failure == nil {
		log.WithError(err).Warn("can't set the exclusive compute mode, so CUDA can bypass MPS on this GPU")
	}
	f.modes[uuid] = now
}

// changeMode saves the old mode first, so that a crash between the two steps loses nothing.
func (f *Fleet) changeMode(uuid string, old, mode gpu.Mode) error {
	if _, saved := f.record().Modes[uuid]; saved { // The mode to put back is the one from before mpshare.
		return f.library.SetMode(uuid, mode)
	}
	err := f.updateRecord(func(r *record) { r.Modes = with(r.Modes, uuid, int(old)) })
	if err != nil {
		err = fmt.Errorf("save the old mode: %w", err)
	} else {
		err = f.library.SetMode(uuid, mode)
	}
	if err != nil && !errors.Is(err, gpu.ErrHung) { // A call that hangs may yet succeed.
		f.forgetMode(uuid)
	}
	return err
}

// restoreModes puts back the mode of each GPU that has left its pool.
func (f *Fleet) restoreModes() {
	for uuid, mode := range f.record().Modes {
		if f.library == nil || f.poolOf(uuid) != nil {
			continue
		}
		err := f.library.SetMode(uuid, gpu.Mode(mode))
		if errors.Is(err, gpu.ErrHung) {
			continue
		}
		// A GPU that can't take it is lost or gone, and the reset that brings it back also resets its mode.
		if err != nil {
			f.Log.WithField("gpu", uuid).WithError(err).Warn("can't put the compute mode back")
		}
		f.forgetMode(uuid)
	}
}

func (f *Fleet) forgetMode(uuid string) {
	_ = f.updateRecord(func(r *record) { r.Modes = without(r.Modes, uuid) }) // checkState reports a failure.
}

// finding returns what an operator should know of the mode, or nil.
func (m modeState) finding(g GPU) *problem.Problem {
	switch {
	case g.IsMIG() || g.Broken != nil:
		return nil
	case m.failure != nil:
		return problem.ComputeMode.New("it refused EXCLUSIVE_PROCESS (%v), so CUDA can bypass MPS and its limits there", m.failure)
	case time.Since(m.resetAt) < resetShownFor:
		return problem.ComputeModeReset.New("something reset its compute mode at %s, and mpsd set it again", m.resetAt.Format(time.TimeOnly))
	}
	return nil
}
