package shares

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

func TestAnOutsidersMemoryIsFreeAsSoonAsItHasEnded(t *testing.T) {
	r := open(t.Context(), t, newHealthyNode(1, 8320), ledger.In(t.TempDir(), "boot"))
	req := api.BookRequest{Holder: api.Holder{Kind: api.KindProcess}, Annotations: map[string]string{"mpshare.dev/fraction": "1"}}
	self, err := proc.Find(os.Getpid())
	require.NoError(t, err)

	r.SetOutsiders([]Outsider{{Process: self.ID, GPU: "GPU-0", Memory: 1}})
	_, err = r.Book(req)
	require.ErrorContains(t, err, "no-capacity")

	r.SetOutsiders([]Outsider{{Process: proc.ID{PID: self.PID, Start: self.Start - 1}, GPU: "GPU-0", Memory: 1}})
	_, err = r.Book(req)
	require.NoError(t, err)
}

func TestClientsBeyondOneForEachShareTakeSlots(t *testing.T) {
	self, err := proc.Find(os.Getpid())
	require.NoError(t, err)
	for driver, limit := range map[node.Driver]int{"580.126.09": 48, "590.48.01": 60} {
		n := newHealthyNode(1, 8320)
		n.view.Driver = driver
		r := open(t.Context(), t, n, ledger.In(t.TempDir(), "boot"))
		book := func(id string) error {
			holder := api.Holder{Kind: api.KindProcess, ID: id}
			_, err := r.Book(api.BookRequest{Holder: holder, Annotations: map[string]string{"mpshare.dev/memory": "1Gi"}})
			return err
		}
		r.SetOutsiders(slices.Repeat([]Outsider{{Process: self.ID, GPU: "GPU-0", Client: true, InShare: true}}, limit-2))
		require.NoError(t, book("a"))
		require.NoError(t, book("b"))
		require.ErrorContains(t, book("c"), fmt.Sprint(limit, " MPS clients run or are booked there"))
	}
}
