package plugin

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	// reportBatch keeps a report well under api.MaxRequest.
	reportBatch = 256
	reportRetry = time.Second
)

// reporter passes the skip lists and the ungranted containers to mpsd, whenever that is there.
type reporter struct {
	client  *api.Client
	skip    *skipList
	log     logrus.FieldLogger
	changed wait.Trigger

	mu      sync.Mutex
	pending []api.UngrantedContainer
}

func (r *reporter) add(pod api.Holder, container, id, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.ContainsFunc(r.pending, func(c api.UngrantedContainer) bool { return c.ID == id }) {
		r.pending = append(r.pending, api.UngrantedContainer{At: time.Now(), Holder: pod, Container: container, ID: id, Message: message})
		r.changed.Fire()
	}
}

// run reports each change until ctx ends.
func (r *reporter) run(ctx context.Context) {
	for {
		select {
		case <-r.changed:
			for !r.send(ctx) && wait.Sleep(ctx, reportRetry) {
			}
		case <-ctx.Done():
			return
		}
	}
}

// send makes one report, and says whether mpsd answered.
func (r *reporter) send(ctx context.Context) bool {
	r.mu.Lock()
	batch := slices.Clone(r.pending[:min(len(r.pending), reportBatch)])
	r.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err := r.client.Report(ctx, api.PluginReport{SkipLists: r.skip.lists(), Ungranted: batch})
	if api.IsUnreachable(err) {
		r.changed.Fire()
		return false
	}
	if err != nil { // An older mpsd, which logs none of them.
		for _, c := range batch {
			r.log.WithFields(logrus.Fields{"namespace": c.Holder.Namespace, "pod": c.Holder.Name, "container": c.Container}).
				WithField("detail", c.Message).Warn("a container started without its share")
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pending = slices.DeleteFunc(r.pending, func(c api.UngrantedContainer) bool { return slices.Contains(batch, c) })
	if len(r.pending) > 0 {
		r.changed.Fire()
	}
	return true
}
