package guardian

import (
	"context"
	"errors"
	"os"
	"time"

	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	// A client opens and closes descriptors as it goes, most of them early. They are copied again after each
	// interval, which doubles from firstCopyInterval to lastCopyInterval, or is longer if it has very many.
	firstCopyInterval = 100 * time.Millisecond
	lastCopyInterval  = 2 * time.Second
	// parentGrace is long enough for an init or a wrapper to exit after its child, and shorter than CUDA takes to start.
	parentGrace = 50 * time.Millisecond
	// handOverTime lets the next guardian start, and a client finish dying that was too far gone for that one to copy.
	handOverTime = time.Second
)

// client is one guarded process. The guardian's mu guards its state.
type client struct {
	*guardian
	proc.ID
	letGo context.CancelFunc

	copies                  []int
	pending, dead, released bool
	failure                 string
}

// guard holds copies of the client's descriptors until it has been dead for the hold, or ctx ends.
func (c *client) guard(ctx context.Context, retired <-chan struct{}) {
	handle, err := c.Open()
	if err != nil {
		if !errors.Is(err, os.ErrProcessDone) {
			c.update(func() { c.pending, c.failure = false, err.Error() })
			wait.Sleep(ctx, lastCopyInterval) // The next request has it tried again.
		}
		return
	}
	defer handle.Close()
	defer c.release()
	parent := c.parentInContainer()

	// Copying has a goroutine of its own, as a tenant can make it block, and must not keep its memory that way.
	exited, closed := make(chan struct{}), make(chan struct{})
	go func() {
		if c.Wait(ctx) {
			close(exited)
		}
	}()
	go func() {
		c.keepCopying(ctx, handle)
		close(closed)
	}()
	select {
	case <-exited:
	case <-closed: // It is exiting, or has executed another program.
	case <-ctx.Done():
	case <-retired:
		if wait.Sleep(ctx, handOverTime) && c.Alive() {
			return
		}
	}
	if ctx.Err() != nil {
		return
	}

	held, cancel := context.WithTimeout(ctx, c.hold)
	defer cancel()
	c.update(func() { c.dead = true })
	select {
	case <-exited:
		// A script's next program needs the memory now, and one that has ended well has left no work running.
		if handle.Succeeded() && wait.Sleep(held, parentGrace) && parent.Alive() {
			return
		}
	case <-held.Done():
	}
	<-held.Done()
}

// parentInContainer returns the zero ID for a container's first process.
func (c *client) parentInContainer() proc.ID {
	info, _ := proc.Lookup(c.PID) // Here and below: with an error, it has none.
	parent, _ := proc.Lookup(info.Parent)
	own, _ := proc.Cgroup(c.PID)
	if parents, err := proc.Cgroup(parent.PID); err != nil || parents != own {
		return proc.ID{}
	}
	return parent.ID
}

// keepCopying returns when the client has none of the descriptors any more, or ctx ends.
func (c *client) keepCopying(ctx context.Context, handle proc.Handle) {
	for interval := firstCopyInterval; ; interval = min(2*interval, lastCopyInterval) {
		began := time.Now()
		copies, err := c.filter.copyFrom(handle)
		if errors.Is(err, errNoDescriptors) {
			c.add(copies) // If it died during the first copying, these are all that there is.
			return
		}
		c.replace(copies, err)
		const restPerWork = 20
		if !wait.Sleep(ctx, max(interval, min(restPerWork*time.Since(began), time.Minute))) {
			return
		}
	}
}

// replace lets go of what the client has closed, which could pin memory. After an error the earlier copies stay.
func (c *client) replace(copies []int, err error) {
	failure := ""
	if err != nil {
		failure = err.Error()
	}
	c.mu.Lock()
	if c.pending || failure != c.failure {
		c.changed.Fire()
	}
	c.pending, c.failure = false, failure
	if err == nil && !c.released {
		c.copies, copies = copies, c.copies
	}
	c.mu.Unlock()
	closeAll(copies)
}

func (c *client) add(copies []int) {
	c.mu.Lock()
	if !c.released {
		c.copies, copies = append(c.copies, copies...), nil
	}
	c.mu.Unlock()
	closeAll(copies)
}

func (c *client) release() {
	c.mu.Lock()
	copies := c.copies
	c.copies, c.released = nil, true
	c.mu.Unlock()
	closeAll(copies)
}
