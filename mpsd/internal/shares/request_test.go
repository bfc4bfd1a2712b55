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

var defaults = request.Defaults{request.KeyCompute: "proportional", request.KeyPriority: "low"}

func TestDefaultsAreAppliedOnce(t *testing.T) {
	n, store := newHealthyNode(1, 16000), ledger.In(t.TempDir(), "boot")
	r := open(t.Context(), t, n, store)
	r.Config.Defaults = defaults
	first, err := r.Book(bookWeb(fourGiB))
	require.NoError(t, err)
	require.Subset(t, first.Edits.Env, []string{"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25", "CUDA_MPS_CLIENT_PRIORITY=1"})
	require.Equal(t, fourGiB, r.Holders()[0].Annotations, "they must stay those that the runtime has")

	for _, later := range []request.Defaults{nil, {request.KeyCompute: "80"}} {
		r = open(t.Context(), t, n, store)
		r.Config.Defaults = later
		again, err := r.Book(bookWeb(fourGiB))
		require.NoError(t, err)
		require.Equal(t, first.Edits.Env, again.Edits.Env)
		require.Equal(t, 25, r.Placement(n.view)[0].Booked.Compute)
		require.True(t, r.Holders()[0].Request.Requests[0].Proportional)
	}
}

func TestAClaimBooksNoComputeThatTheSchedulerHasNotCounted(t *testing.T) {
	written := defaults.Apply(fourGiB)
	for _, tc := range []struct {
		name        string
		kind        api.Kind
		annotations map[string]string
		booked      int
	}{
		{"the webhook wrote the default", api.KindPod, written, 25},
		{"the webhook had none", api.KindPod, fourGiB, 0},
		{"a fraction", api.KindPod, map[string]string{"mpshare.dev/fraction": "1/4"}, 25},
		{"a claim written by hand", api.KindClaim, fourGiB, 0},
	} {
		t.Run(tc.name, func(t *testing.T) {
			r := open(t.Context(), t, newHealthyNode(2, 16000), ledger.In(t.TempDir(), "boot"))
			r.Config.Defaults = defaults
			prepare := onGPU1
			prepare.Holder.Kind, prepare.Annotations = tc.kind, tc.annotations
			_, err := r.Prepare(prepare)
			require.NoError(t, err)
			share := r.Holders()[0].Shares[0]
			require.Equal(t, []int{tc.booked, 25}, []int{share.Compute, share.Ceiling})
			require.True(t, share.LowPriority)
		})
	}
}

func TestAPodCountedInTotalsBooksNoComputeOfTheNodesDefaults(t *testing.T) {
	r := open(t.Context(), t, newHealthyNode(1, 16000), ledger.In(t.TempDir(), "boot"))
	r.Config.Defaults = defaults
	counted := bookWeb(fourGiB)
	counted.Counted = true
	_, err := r.Book(counted)
	require.NoError(t, err)
	share := r.Holders()[0].Shares[0]
	require.Equal(t, []int{0, 25}, []int{share.Compute, share.Ceiling})
}

func TestARestoredShareBooksItsProportionalCompute(t *testing.T) {
	n := newHealthyNode(1, 16000)
	book := bookWeb(defaults.Apply(fourGiB))
	grant, err := open(t.Context(), t, n, ledger.In(t.TempDir(), "boot")).Book(book)
	require.NoError(t, err)
	running := api.Container{ID: "c", Name: "app", PID: os.Getpid(), GPUs: grant.GPUs}
	running.Spec.Env = grant.Edits.Env
	r := open(t.Context(), t, n, ledger.In(t.TempDir(), "boot"))
	require.NoError(t, r.Restore(api.RestoreRequest{
		Holder: web, Sandbox: book.Sandbox, Annotations: book.Annotations, Containers: []api.Container{running},
	}))
	require.Equal(t, 25, r.Holders()[0].Shares[0].Compute)
}
