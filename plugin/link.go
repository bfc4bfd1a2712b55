package plugin

import (
	"context"
	"sync"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	probeInterval = 50 * time.Millisecond
	// reconcileRetry is for an mpsd that answers but can't rebuild its ledger yet.
	reconcileRetry = time.Second
)

// link says whether mpsd is worth calling. While it isn't, annotated containers
// are refused at once, so that other pods don't queue behind their timeouts.
type link struct {
	// tried is closed once the first attempt to reach mpsd has an outcome.
	tried chan struct{}
	once  sync.Once

	mu sync.Mutex
	// down is why mpsd is not to be called, or nil.
	down error
	// cut ends the session, while there is one.
	cut context.CancelCauseFunc
}

func newLink() *link {
	return &link{tried: make(chan struct{}), down: refusal.New(refusal.NotReady, "the NRI plugin has yet to reach mpsd")}
}

// check returns why mpsd is not to be called, or nil.
func (l *link) check(ctx context.Context) error {
	select {
	case <-l.tried:
	case <-ctx.Done():
		l.once.Do(func() { close(l.tried) })
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.down
}

func (l *link) set(down error, cut context.CancelCauseFunc) {
	l.mu.Lock()
	l.down, l.cut = down, cut
	l.mu.Unlock()
	l.once.Do(func() { close(l.tried) })
}

// note takes the link down if a call got no answer.
func (l *link) note(err error) {
	if !api.IsUnreachable(err) {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cut != nil {
		l.down = err
		l.cut(err)
	}
}

// keepLink reconciles with mpsd, and again whenever it has been away: it may have lost its ledger.
func (h *handler) keepLink(ctx context.Context) {
	lastError := ""
	for delay := time.Duration(0); wait.Sleep(ctx, delay); {
		delay = probeInterval
		err := h.probe(ctx)
		if err == nil {
			if err = h.reconcile(ctx); err != nil && !api.IsUnreachable(err) {
				delay = reconcileRetry
			}
		}
		if err == nil {
			lastError, err = "", h.holdSession(ctx)
		}
		h.link.set(refusal.From(err), nil)
		if err.Error() != lastError && ctx.Err() == nil {
			lastError = err.Error()
			h.log.WithError(err).Warn("refusing annotated containers until mpsd is back")
		}
	}
}

// probe passes once mpsd answers and has had its first look at the GPUs.
func (h *handler) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	status, err := h.client.Status(ctx)
	if err == nil && status.Starting && len(status.GPUs) == 0 {
		return refusal.New(refusal.NotReady, "mpsd is starting")
	}
	return err
}

// holdSession keeps the link up, and returns why it went down.
func (h *handler) holdSession(ctx context.Context) error {
	ctx, cut := context.WithCancelCause(ctx)
	defer cut(nil)
	h.link.set(nil, cut)
	h.log.Info("reconciled with mpsd")
	err := h.client.Session(ctx, h.runtime)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
