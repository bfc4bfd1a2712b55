package api

import (
	"bufio"
	"bytes"
	"context"
	"iter"
	"net/http"
	"time"

	"mpshare.dev/mpshare/internal/wait"
)

const (
	// Heartbeat is the longest that mpsd leaves a watch silent. With nothing new, it sends an empty line.
	Heartbeat = time.Second
	// watchTimeout is the silence after which mpsd counts as frozen.
	watchTimeout = 5 * Heartbeat
	// watchRetry is also how often an older mpsd, which answers once and closes, is asked.
	watchRetry = 250 * time.Millisecond
)

// Watch yields mpsd's status at once, and again whenever it changes, until ctx ends. While mpsd is
// away or frozen it yields an error for each attempt to reconnect, and then the status, changed or not.
// Statuses queue up behind a slow loop body.
func (c *Client) Watch(ctx context.Context) iter.Seq2[Status, error] {
	return func(yield func(Status, error) bool) {
		var last []byte
		for delay := time.Duration(0); wait.Sleep(ctx, delay); delay = watchRetry {
			for line, err := range c.watchOnce(ctx) {
				if err == nil && bytes.Equal(line, last) {
					continue
				}
				last = line
				var status Status
				if err == nil {
					err = decode(RouteStatus, line, &status)
				}
				if ctx.Err() != nil || !yield(status, err) {
					return
				}
			}
		}
	}
}

// watchOnce yields one connection's statuses. Its end is an error only if it gave none, or mpsd fell silent:
// the next connection shows whether mpsd has gone.
func (c *Client) watchOnce(ctx context.Context) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		silence := time.AfterFunc(watchTimeout, func() { cancel(context.DeadlineExceeded) })
		defer silence.Stop()
		response, err := c.send(ctx, http.MethodGet, RouteStatus+"?watch=true", nil)
		if err != nil {
			yield(nil, err)
			return
		}
		defer func() { _ = response.Body.Close() }()
		lines := bufio.NewReader(response.Body)
		for answered := false; ; answered = true {
			line, err := lines.ReadBytes('\n')
			silence.Stop() // The caller's time is not mpsd's silence.
			if err != nil {
				if !answered || ctx.Err() != nil {
					yield(nil, c.unreachable(err))
				}
				return
			}
			if len(line) > 1 && !yield(line, nil) {
				return
			}
			silence.Reset(watchTimeout)
		}
	}
}
