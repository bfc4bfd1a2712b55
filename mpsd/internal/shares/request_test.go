package shares

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/mpsd/internal/ledger"
)

func bookWeb(annotations map[string]string) api.BookRequest {
	return api.BookRequest{Holder: web, Sandbox: api.Sandbox{ID: "sandbox", PID: os.Getpid()}, Annotations: annotations, Container: "app"}
}

// reopenWith books 4Gi, changes the stored record, and starts another mpsd on it.
func reopenWith(t *testing.T, change func(*ledger.Holder)) *Registry {
	t.Helper()
	n, store := newHealthyNode(1, 16000), ledger.In(t.TempDir(), "boot")
	r := open(t.Context(), t, n, store)
	_, err := r.Book(bookWeb(fourGiB))
	require.NoError(t, err)
	h := r.Holders()[0]
	change(&h)
	require.NoError(t, store.Save(h))
	return open(t.Context(), t, n, store)
}

func TestWhatTheLedgerHasIsNotParsedAgain(t *testing.T) {
	later := bookWeb(map[string]string{"mpshare.dev/memory": "4Gi", "mpshare.dev/from-a-later-release": "1"})
	restore := api.RestoreRequest{
		Holder: web, Sandbox: later.Sandbox, Annotations: later.Annotations,
		Containers: []api.Container{{ID: "c", Name: "app", PID: os.Getpid(), GPUs: []string{"GPU-0"}}},
	}
	r := reopenWith(t, func(h *ledger.Holder) { h.Annotations = later.Annotations })
	require.NoError(t, r.Restore(restore))
	grant, err := r.Book(later)
	require.NoError(t, err)
	require.Equal(t, []string{"GPU-0"}, grant.GPUs)

	r = reopenWith(t, func(h *ledger.Holder) { h.Annotations, h.Request = later.Annotations, request.Pod{} })
	require.NoError(t, r.Restore(restore), "what runs goes on")
	require.Len(t, r.Holders()[0].Running(), 1)
	_, err = r.Book(later)
	require.NoError(t, err, "and restarts")
	later.Container = "another"
	_, err = r.Book(later)
	require.ErrorContains(t, err, "unknown key", "a new container must not start with no share")
}

func TestARecordWithNoRequestIsResolvedWhenItIsLoaded(t *testing.T) {
	r := reopenWith(t, func(h *ledger.Holder) {
		h.Annotations, h.Request = map[string]string{"mpshare.dev/memory": "4Gi", "mpshare.dev/b.memory": "1Gi"}, request.Pod{}
	})
	r.Rebuilt()
	share, _ := r.Holders()[0].Share("b")
	require.EqualValues(t, 1024, share.Memory())
}

func TestAChangeReplacesTheBookingOnlyIfItIsGranted(t *testing.T) {
	n, store := newHealthyNode(2, 16000), ledger.In(t.TempDir(), "boot")
	r := open(t.Context(), t, n, store)
	requireBooked := func(first, second int) {
		t.Helper()
		for _, registry := range []*Registry{r, open(t.Context(), t, n, store)} {
			gpus := registry.Placement(n.view)
			require.Equal(t, []int{first, second}, []int{int(gpus[0].Booked.Memory), int(gpus[1].Booked.Memory)})
		}
	}
	_, err := r.Book(bookWeb(fourGiB))
	require.NoError(t, err)

	_, err = r.Book(bookWeb(map[string]string{"mpshare.dev/memory": "20Gi"}))
	require.ErrorContains(t, err, "no-such-gpu")
	requireBooked(4096, 0)
	elsewhere := onGPU1
	elsewhere.GPUs = map[string][]string{"": {"GPU-7"}}
	_, err = r.Prepare(elsewhere)
	require.ErrorContains(t, err, "GPU-7")
	requireBooked(4096, 0)

	_, err = r.Book(bookWeb(map[string]string{"mpshare.dev/memory": "14Gi", "mpshare.dev/uuid": "GPU-0"}))
	require.NoError(t, err, "the room of the booking that it replaces is its own")
	requireBooked(14336, 0)
	_, err = r.Prepare(onGPU1)
	require.NoError(t, err)
	requireBooked(0, 4096)
}
