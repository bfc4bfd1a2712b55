package mpsd

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/internal/text"
	"mpshare.dev/mpshare/internal/wait"
)

const listenRetry = 5 * time.Second

// serveProbes keeps trying a port that is taken, as that must not keep pods from their shares.
func (d *daemon) serveProbes(ctx context.Context, address string) {
	if address == "" {
		return
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", d.metrics.Handler())
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if failure := d.livenessFailure(); failure != nil {
			http.Error(w, failure.Error(), http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		status := d.status()
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		if !status.Ready {
			w.WriteHeader(http.StatusServiceUnavailable)
			fmt.Fprintln(w, text.Clean(status.Problem))
		}
		for _, finding := range status.AllFindings() {
			fmt.Fprintf(w, "%s %s: %s\n", finding.Severity, finding.Code, text.Clean(finding.Line()))
		}
	})
	var errs service.ErrorLog
	for ctx.Err() == nil {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err == nil {
			server := &http.Server{Handler: mux, ReadHeaderTimeout: headerTimeout}
			go d.accept(server, listener)
			<-ctx.Done()
			shutDown(server)
			return
		}
		errs.Warn(d.log, err, "can't serve metrics; free the port or change -metrics-address")
		wait.Sleep(ctx, listenRetry)
	}
}
