package mpsd

import (
	"context"
	"net"
	"net/http"
	"time"

	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	// stuckAfter is how long the driver may keep mpsd waiting before mpsd counts as hung.
	stuckAfter  = 2 * time.Minute
	listenRetry = 5 * time.Second
)

// alive reports whether mpsd itself works. A node with no driver is alive, and not ready.
func (d *daemon) alive() bool {
	d.shares.InUse(nil) // It doesn't return if admission is stuck.
	return d.fleet.SinceReconcile() < stuckAfter
}

// serveHealth keeps trying a port that is taken, as that must not keep pods from their shares.
func (d *daemon) serveHealth(ctx context.Context, address string) {
	if address == "" {
		return
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", d.metrics.Handler())
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if !d.alive() {
			http.Error(w, "the driver has not answered for "+stuckAfter.String(), http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if status := d.status(); !status.Ready {
			http.Error(w, status.Problem, http.StatusServiceUnavailable)
		}
	})
	var errs service.ErrorLog
	for ctx.Err() == nil {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err == nil {
			d.serve(ctx, listener, mux)
			return
		}
		errs.Warn(d.log, err, "can't serve metrics; free the port or change -metrics-address")
		wait.Sleep(ctx, listenRetry)
	}
}
