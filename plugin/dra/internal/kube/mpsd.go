package kube

import (
	"context"
	"sync/atomic"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/wait"
)

// WatchStatus follows mpsd until ctx ends, and fires the triggers at each change. It waits for mpsd's first answer or
// failure, and returns a function that gives the latest. Its callers share that status, and must not change it.
func WatchStatus(ctx context.Context, mpsd *api.Client, changed ...wait.Trigger) func() (api.Status, error) {
	type answer struct {
		status api.Status
		err    error
	}
	var latest atomic.Pointer[answer]
	latest.Store(&answer{err: context.Canceled})
	first := wait.NewTrigger()
	go func() {
		defer first.Fire()
		for status, err := range mpsd.Watch(ctx) {
			latest.Store(&answer{status, err})
			first.Fire()
			for _, trigger := range changed {
				trigger.Fire()
			}
		}
	}()
	<-first
	return func() (api.Status, error) {
		last := latest.Load()
		return last.status, last.err
	}
}
