package shares

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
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
