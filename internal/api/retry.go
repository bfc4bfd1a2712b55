package api

import (
	"context"
	"errors"
	"io/fs"
	"syscall"
	"time"

	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
)

const (
	bookTimeout = 30 * time.Second
	// restartTimeout is how long a booking waits for an mpsd that isn't there.
	restartTimeout = 3 * time.Second
	// admitTimeout leaves mpsd its 90 seconds to give a cause, and ends before the runtime kills the gate.
	admitTimeout = 100 * time.Second
	// absenceTimeout is how long an admission waits for an mpsd that is restarting.
	absenceTimeout = 90 * time.Second
	absencePoll    = 50 * time.Millisecond
)

// BookWithRetry waits for an mpsd that is starting, as at boot. It is for a lone container or process, which nobody tries again.
func (c *Client) BookWithRetry(ctx context.Context, req BookRequest) (*edits.Grant, error) {
	ctx, cancel := context.WithTimeout(ctx, bookTimeout)
	defer cancel()
	settled := false
	for began := time.Now(); ; time.Sleep(absencePoll) {
		grant, err := c.Book(ctx, req)
		if err == nil || refusal.From(err).Reason != refusal.NotReady || settled || ctx.Err() != nil {
			return grant, err
		}
		if !IsUnreachable(err) {
			// One more try follows, as mpsd may have become ready since it refused.
			status, statusErr := c.Status(ctx)
			settled = statusErr == nil && !status.Starting || time.Since(began) > bookTimeout*2/3
			continue
		}
		if _, malformed := request.ParseLone(req.Annotations); malformed != nil {
			return nil, malformed // Waiting won't cure that, so it comes first.
		}
		if c.IsForbidden() || time.Since(began) > restartTimeout {
			return nil, err
		}
	}
}

// IsForbidden reports whether this process may not use the socket.
// It asks the kernel, as a rootless engine is root in its own user namespace.
func (c *Client) IsForbidden() bool {
	const write = 2
	return errors.Is(syscall.Access(c.socket, write), fs.ErrPermission)
}

// AdmitWithRetry waits for an mpsd that is restarting, as a failed gate costs a Job an attempt.
func (c *Client) AdmitWithRetry(ctx context.Context, req AdmitRequest) error {
	ctx, cancel := context.WithTimeout(ctx, admitTimeout)
	defer cancel()
	for began := time.Now(); ; time.Sleep(absencePoll) {
		if err := c.Admit(ctx, req); !IsUnreachable(err) || ctx.Err() != nil || time.Since(began) > absenceTimeout {
			return err
		}
	}
}
