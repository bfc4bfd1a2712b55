package hook

import (
	"context"
	"time"

	"tags.cncf.io/container-device-interface/pkg/cdi"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/refusal"
)

// releaseTimeout is short, as the engine waits, and mpsd finds out by itself in the end.
const releaseTimeout = 2 * time.Second

// host is where a machine keeps what the front ends use.
type host struct {
	socket  string
	records records
	cdiDirs []string
}

func thisHost() host {
	return host{socket: api.DefaultSocket, records: recordsDir, cdiDirs: cdi.DefaultSpecDirs}
}

func (h host) book(req api.BookRequest) (*edits.Grant, error) {
	client := api.NewClient(h.socket)
	grant, err := client.BookWithRetry(context.Background(), req)
	if api.IsUnreachable(err) && client.IsForbidden() {
		return nil, refusal.New(refusal.NotReady, "a rootless engine can't get a share, as mpsd answers root only; run the engine as root")
	}
	return grant, err
}

// release frees a lone container's share, and forgets the container.
func (h host) release(id string) {
	h.records.remove(id)
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	_ = api.NewClient(h.socket).Release(ctx, api.ReleaseRequest{Holder: holderOf(id)})
}

func holderOf(id string) api.Holder { return api.Holder{Kind: api.KindContainer, ID: id} }
