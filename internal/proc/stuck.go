package proc

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// A deadline is counted in steps, so that a time for which we got no CPU is not held against the call.
const (
	deadlineSteps = 5
	deadlineStep  = 100 * time.Millisecond
)

// ErrStuck means that the kernel has not answered for a process in time. The process still exists.
var ErrStuck = errors.New("it is stuck in the kernel")

// Lookup is Find for a tenant's process. Reading /proc blocks while a process is in the middle of an
// exec, which a stalled mount can make last for ever. Lookup then fails with ErrStuck.
func Lookup(pid int) (Info, error) {
	return within(&statCalls, pid, func() (Info, error) { return Find(pid) })
}

var statCalls, stderrCalls, descriptorCalls calls

// calls bounds one kind of system call that can't be cancelled. One that blocks keeps its thread, so a process has only one at a time.
type calls struct {
	byPID sync.Map
	stuck atomic.Int32
}

type call struct{ done, overdue chan struct{} }

// within returns what do does, or ErrStuck. Until a call that is overdue has returned, later ones for that pid fail at once.
func within[T any](c *calls, pid int, do func() (T, error)) (T, error) {
	var none, value T
	var err error
	ours := &call{make(chan struct{}), make(chan struct{})}
	tick := time.NewTicker(deadlineStep)
	defer tick.Stop()
	var running *call
	for steps := 0; steps < deadlineSteps; {
		if running == nil {
			stored, taken := c.byPID.LoadOrStore(pid, ours)
			running = stored.(*call)
			if !taken {
				go func() {
					value, err = do()
					c.byPID.Delete(pid)
					close(ours.done)
				}()
			}
		}
		select {
		case <-running.done:
			if running == ours {
				return value, err
			}
			running = nil
		case <-running.overdue:
			steps = deadlineSteps
		case <-tick.C:
			steps++
		}
	}
	if running == ours {
		close(ours.overdue)
		c.stuck.Add(1)
		go func() {
			<-ours.done
			c.stuck.Add(-1)
		}()
	}
	return none, fmt.Errorf("process %d: %w", pid, ErrStuck)
}
