package mpsd

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"mpshare.dev/mpshare/internal/api"
)

func TestWatchersShareOneStatusAndGetOnlyChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var made atomic.Int32
		var drained atomic.Bool
		feed := newStatusFeed(func() api.Status {
			made.Add(1)
			return api.Status{Drained: drained.Load()}
		})
		running, stop := context.WithCancel(t.Context())
		go feed.run(running)
		time.Sleep(time.Minute)
		assert.Zero(t, made.Load(), "nobody watches")

		var streams sync.WaitGroup
		watchers := make([]*httptest.ResponseRecorder, 20)
		for i := range watchers {
			watchers[i] = httptest.NewRecorder()
			streams.Go(func() { feed.stream(running, watchers[i], httptest.NewRequest(http.MethodGet, api.RouteStatus, nil)) })
			synctest.Wait()
		}
		made.Store(0)
		drained.Store(true)
		time.Sleep(10 * api.Heartbeat)
		assert.EqualValues(t, 10, made.Load())
		stop()
		streams.Wait()

		for _, watcher := range watchers {
			statuses := strings.Fields(watcher.Body.String())
			if assert.Len(t, statuses, 2) {
				assert.Contains(t, statuses[0], `"drained":false`)
				assert.Contains(t, statuses[1], `"drained":true`)
			}
			assert.Contains(t, watcher.Body.String(), "}"+strings.Repeat("\n", 10), "heartbeats")
		}
	})
}
