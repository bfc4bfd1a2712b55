// Package wait paces loops, and stops waiting when their context ends.
package wait

import (
	"context"
	"time"
)

// Sleep waits, and reports whether ctx lasted.
func Sleep(ctx context.Context, d time.Duration) bool {
	return Trigger(nil).Wait(ctx, d)
}

// Trigger wakes a loop early. Calls to Fire that come while the loop is busy count as one.
type Trigger chan struct{}

// NewTrigger returns a trigger that has not fired.
func NewTrigger() Trigger { return make(Trigger, 1) }

// Fire never blocks.
func (t Trigger) Fire() {
	select {
	case t <- struct{}{}:
	default:
	}
}

// Wait waits for Fire, but no longer than d, and reports whether ctx lasted.
func (t Trigger) Wait(ctx context.Context, d time.Duration) bool {
	select {
	case <-t:
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
