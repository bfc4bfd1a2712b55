package plugin

import (
	"context"
	"sync"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	probeInterval = 50 * time.Millisecond
	// reconcileRetry is for an mpsd that answers but can't rebuild its ledger yet.
	reconcileRetry = time.Second
)

// breaker is a circuit breaker for calls to mpsd. While there is no session, annotated
// containers are refused at once, so that other pods don't queue behind their timeouts.
type breaker struct {
	// tried ends once the first attempt to reach mpsd has an outcome, or a caller has waited in vain for that.
	tried     <-chan struct{}
	markTried func()

	mu sync.Mutex
	// down is why mpsd is not to be called, or nil.
	down error
	// endSession is nil while there is no session.
	endSession context.CancelCauseFunc
}

func newBreaker() *breaker {
	tried := make(chan struct{})
	return &breaker{
		tried: tried, markTried: sync.OnceFunc(func() { close(tried) }),
		down: refusal.New(refusal.NotReady, "the NRI plugin has yet to reach mpsd"),
	}
}

// check returns why mpsd is not to be called, or nil.
func (b *breaker) check(ctx context.Context) error {
	select {
	case <-b.tried:
	case <-ctx.Done():
		b.markTried()
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.down
}

func (b *breaker) set(down error, endSession context.CancelCauseFunc) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.down, b.endSession = down, endSession
	b.markTried()
}

// observe ends the session if a call got no answer.
func (b *breaker) observe(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if api.IsUnreachable(err) && b.endSession != nil {
		b.down = err
		b.endSession(err)
	}
}

// maintainSession reconciles with mpsd, and again whenever it has been away: it may have lost its ledger.
func (h *handler) maintainSession(ctx context.Context) {
	var errs service.ErrorLog
	for delay := time.Duration(0); wait.Sleep(ctx, delay); {
		delay = probeInterval
		err := h.probe(ctx)
		if err == nil {
			err = h.reconcile(ctx)
			if err != nil && !api.IsUnreachable(err) {
				delay = reconcileRetry
			}
		}
		if err == nil {
			errs = service.ErrorLog{}
			err = h.holdSession(ctx)
		}
		h.breaker.set(refusal.From(err), nil)
		if ctx.Err() == nil {
			errs.Warn(h.log, err, "refusing annotated containers until mpsd is back")
		}
	}
}

// probe passes once mpsd answers and has listed the GPUs.
func (h *handler) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	status, err := h.client.Status(ctx)
	if err == nil && status.Starting && len(status.GPUs) == 0 {
		return refusal.New(refusal.NotReady, "mpsd is starting")
	}
	return err
}

// holdSession lets calls through while the session lasts, and returns why it ended.
func (h *handler) holdSession(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	h.reporter.send(ctx)
	go h.reporter.run(ctx)
	h.breaker.set(nil, cancel)
	h.log.Info("reconciled with mpsd")
	err := h.client.Session(ctx, h.runtime)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
