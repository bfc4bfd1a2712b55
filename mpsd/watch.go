package mpsd

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"sync"
	"time"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/wait"
)

// minRefreshInterval makes one status of a burst of changes.
const minRefreshInterval = 100 * time.Millisecond

// statusFeed makes one status for all watchers: when told of a change, and at each heartbeat for the changes that nobody announces.
type statusFeed struct {
	status  func() api.Status
	changed wait.Trigger

	// mu guards the rest. It is held while a status is made, so a stuck mpsd sends no heartbeat.
	mu       sync.Mutex
	watchers int
	latest   []byte
	// refreshed is closed and replaced at each refresh.
	refreshed chan struct{}
}

func newStatusFeed(status func() api.Status) *statusFeed {
	return &statusFeed{status: status, changed: wait.NewTrigger(), refreshed: make(chan struct{})}
}

func (f *statusFeed) run(ctx context.Context) {
	for f.changed.Wait(ctx, api.Heartbeat-minRefreshInterval) {
		f.refresh(0)
		wait.Sleep(ctx, minRefreshInterval)
	}
}

// refresh adds to the count of watchers, and makes a new status if there are any.
func (f *statusFeed) refresh(added int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.watchers += added
	if f.watchers == 0 {
		return
	}
	encoded, _ := json.Marshal(f.status()) // It has only plain fields.
	f.latest = slices.Concat(encoded, []byte("\n"))
	close(f.refreshed)
	f.refreshed = make(chan struct{})
}

func (f *statusFeed) current() (line []byte, refreshed <-chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.latest, f.refreshed
}

// stream serves one watcher until it leaves or running ends. A slow one misses statuses, and holds up nobody.
func (f *statusFeed) stream(running context.Context, w http.ResponseWriter, r *http.Request) {
	f.refresh(+1) // The first status must show what the caller has just done.
	defer f.refresh(-1)
	w.Header().Set("Content-Type", "application/json")
	var sent []byte
	for {
		latest, refreshed := f.current()
		line := latest
		if bytes.Equal(latest, sent) {
			line = []byte("\n")
		}
		sent = latest
		_, _ = w.Write(line) // If this or the flush fails, the request's context ends.
		_ = http.NewResponseController(w).Flush()
		select {
		case <-refreshed:
		case <-r.Context().Done():
			return
		case <-running.Done():
			return
		}
	}
}
