package shares

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

var (
	web     = api.Holder{Kind: api.KindPod, ID: "1", Namespace: "default", Name: "web"}
	fourGiB = map[string]string{"mpshare.dev/memory": "4Gi"}
	onGPU1  = api.PrepareRequest{Claim: "claim", Holder: web, Annotations: fourGiB, GPUs: map[string][]string{"": {"GPU-1"}}}
)

func TestAPodWithAClaimGetsOnlyTheSchedulersGPU(t *testing.T) {
	r := open(t.Context(), t, newHealthyNode(2, 16000), ledger.In(t.TempDir(), "boot"))
	create := api.BookRequest{Holder: web, Annotations: fourGiB, Container: "app", Claimed: true}
	for range 2 {
		_, err := r.Book(create)
		require.ErrorIs(t, err, errUnprepared)
		require.Empty(t, r.Holders())

		_, err = r.Prepare(onGPU1)
		require.NoError(t, err)
		grant, err := r.Book(create)
		require.NoError(t, err)
		require.Equal(t, []string{"nvidia.com/gpu=GPU-1"}, grant.Devices)
		require.Len(t, r.Revoke([]string{"GPU-1"}), 1)
	}
}

func TestABookingWithNoProcessExpiresUnlessAClaimHoldsIt(t *testing.T) {
	n, store := newHealthyNode(2, 16000), ledger.In(t.TempDir(), "boot")
	r := open(t.Context(), t, n, store)
	_, err := r.Prepare(onGPU1)
	require.NoError(t, err)
	_, err = r.Book(api.BookRequest{Holder: api.Holder{Kind: api.KindContainer, ID: "lone"}, Annotations: fourGiB})
	require.NoError(t, err)
	require.Len(t, open(t.Context(), t, n, store).Holders(), 2)

	for _, h := range r.Holders() {
		h.BookedAt = time.Now().Add(-ledger.PendingTimeout - time.Second)
		require.NoError(t, store.Save(h))
	}
	left := open(t.Context(), t, n, store).Holders()
	require.Len(t, left, 1)
	require.Equal(t, web, left[0].Holder)
}
