//go:build node

package tests

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/placement"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/plugin/dra/internal/claim"
	"mpshare.dev/mpshare/plugin/dra/internal/inventory"
	"mpshare.dev/mpshare/tests/harness"
)

const (
	scheduler harness.Daemon = "kube-scheduler"
	// teams is how many namespaces share a fleet. The first asks for more than its quota.
	teams = 4
)

// fleet is a cluster of nodes that exist only in the API. It watches the pods, as listing them is heavy.
type fleet struct {
	cluster
	mode  string
	api   *kubernetes.Clientset
	pods  func(keep func(corev1.Pod) bool) []corev1.Pod
	nodes map[string][]booking.GPU
}

// connect returns a client with no limit on its rate, for what would take too many runs of kubectl.
func (c cluster) connect() *kubernetes.Clientset {
	connection, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	require.NoError(c.t, err)
	connection.QPS, connection.WarningHandler = -1, rest.NoWarnings{}
	return kubernetes.NewForConfigOrDie(connection)
}

func newFleet(c cluster, mode string) *fleet {
	f := &fleet{cluster: c, mode: mode, api: c.connect(), nodes: map[string][]booking.GPU{}}
	factory := informers.NewSharedInformerFactory(f.api, 0)
	lister := factory.Core().V1().Pods().Lister()
	factory.Start(c.t.Context().Done())
	factory.WaitForCacheSync(c.t.Context().Done())
	f.pods = func(keep func(corev1.Pod) bool) (kept []corev1.Pod) {
		all, _ := lister.List(labels.Everything())
		for _, p := range all {
			if keep(*p) {
				kept = append(kept, *p)
			}
		}
		return kept
	}
	return f
}

// mixedPod asks for 1 to 16 GiB or a part of a GPU, and now and then for a model, several GPUs or a second share.
func mixedPod(random *rand.Rand, name string) corev1.Pod {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	asks := strings.Fields(pick("memory=2Gi", "memory=3G", "memory=4Gi compute=10", "memory=6Gi", "memory=8Gi", "memory=8Gi compute=25",
		"memory=12Gi", "memory=16Gi", "fraction=1/6", "memory=15%"))
	if random.IntN(4) == 0 {
		asks = append(asks, pick("gpus=2", "gpus=3", "gpus=all", "model=L4", "model=a10,T4", "side.memory=1Gi"))
	}
	p := onAPIOnlyNodes(newPod(name, asks...))
	p.Spec.Containers = append(p.Spec.Containers, corev1.Container{Name: "side", Image: p.Spec.Containers[0].Image})
	return p
}

func isBound(p corev1.Pod) bool { return p.Spec.NodeName != "" }

func isUnbound(p corev1.Pod) bool { return p.Spec.NodeName == "" }

// create returns those of the pods that their quota admitted, once each has its claim.
func (f *fleet) create(pods []corev1.Pod) (admitted []corev1.Pod) {
	var creating errgroup.Group
	creating.SetLimit(8)
	created := make([]bool, len(pods))
	for i, p := range pods {
		creating.Go(func() error {
			_, err := f.api.CoreV1().Pods(p.Namespace).Create(f.t.Context(), &p, metav1.CreateOptions{})
			if created[i] = err == nil; err != nil && !strings.Contains(err.Error(), "exceeded quota") {
				return err
			}
			return nil
		})
	}
	require.NoError(f.t, creating.Wait())
	names := map[string]bool{}
	for i, p := range pods {
		if created[i] {
			admitted, names[p.Name] = append(admitted, p), true
		}
	}
	f.awaitProgress("each pod has its claim", func() int {
		return len(admitted) - len(f.pods(func(p corev1.Pod) bool {
			return names[p.Name] && len(p.Status.ResourceClaimStatuses) == len(p.Spec.ResourceClaims)
		}))
	})
	return admitted
}

// schedule starts the scheduler, and waits until it has been through all the pods that wait. It returns how many it placed a second.
func (f *fleet) schedule() (rate float64) {
	began := time.Now().Truncate(time.Second)
	f.Start(scheduler)
	f.awaitProgress("the scheduler has tried each pod", func() int {
		return len(f.pods(func(p corev1.Pod) bool { return isUnbound(p) && !isUnschedulable(p) }))
	})
	var times []time.Time
	for _, p := range f.pods(isBound) {
		if at := inventory.ConditionOf(&p, corev1.PodScheduled).LastTransitionTime.Time; !at.Before(began) {
			times = append(times, at)
		}
	}
	took := slices.MaxFunc(times, time.Time.Compare).Sub(slices.MinFunc(times, time.Time.Compare)) + time.Second // They are whole seconds.
	return float64(len(times)) / took.Seconds()
}

// awaitProgress waits until nothing is left, for as long as that keeps falling.
func (c cluster) awaitProgress(what string, left func() int) {
	c.t.Helper()
	for last := left(); last > 0; {
		c.Until(what, func() bool {
			time.Sleep(min(time.Duration(last)*10*time.Millisecond, 2*time.Second)) // Looking takes the scheduler's CPU.
			before := last
			last = left()
			return last < before
		})
	}
}

// newSizes offers a pod that waits nodes of a size that nobody knew of when it was admitted.
func (f *fleet) newSizes(nodeCount int) {
	f.addNodes(0, 1)
	f.Until("the webhook knows of the first node", func() bool {
		return f.tryApply(pod("probe", "fraction=1", "model=T4"), "--dry-run=server").Stderr == ""
	})
	f.apply(toJSON(onAPIOnlyNodes(newPod("one", "fraction=1", "gpus=all"))), toJSON(onAPIOnlyNodes(newPod("two", "fraction=1", "gpus=all"))))
	f.Until("one has no room", func() bool { return len(f.pods(isUnschedulable)) == 1 })
	f.addNodes(1, nodeCount)
	f.Until("both have a node", func() bool { return len(f.pods(isBound)) == 2 })
	f.kubectl("delete", "pods", "--all", "--force")
	f.Until("their claims have gone", func() bool { return f.kubectl("get", "resourceclaims", "-o", "name") == "" })
}

// prepare makes teams with quotas, and their pods of three priorities, while the scheduler is stopped.
func (f *fleet) prepare(podCount int) (admitted []corev1.Pod) {
	for i, class := range []string{"fleet-0", "fleet-1", "fleet-2", "fleet-urgent"} {
		f.kubectl("create", "priorityclass", class, fmt.Sprint("--value=", i))
	}
	for team := range teams {
		namespace, quota := fmt.Sprint("mixed-", team), podCount/teams*100_000
		if team == 0 {
			quota = podCount / teams * 8000
		}
		f.kubectl("create", "namespace", namespace)
		f.kubectl("-n", namespace, "create", "quota", "gpu", fmt.Sprintf("--hard=services=0,requests.%s=%d", inventory.MemoryResource, quota))
		f.kubectl("-n", namespace, "wait", "--for=create", "serviceaccount/default", "--timeout=2m")
		f.Until("the API server enforces the quota", func() bool { // Its cache learns of a quota later than its clients can.
			probe := f.Exec("kubectl", "-n", namespace, "create", "service", "clusterip", "probe", "--tcp=80", "--dry-run=server")
			return strings.Contains(probe.Stderr, "exceeded quota")
		})
	}
	random := rand.New(rand.NewPCG(1, uint64(podCount)))
	var pods []corev1.Pod
	for i := range podCount {
		p := withClass(fmt.Sprint("fleet-", random.IntN(3)), mixedPod(random, fmt.Sprint("mixed-", i)))
		p.Namespace = fmt.Sprint("mixed-", i%teams)
		pods = append(pods, p)
	}
	f.Stop(scheduler)
	admitted = f.create(pods)
	var counted size.MiB
	for _, p := range f.pods(func(p corev1.Pod) bool { return p.Namespace == "mixed-0" }) {
		counted += inventory.Requested(&p).Memory
	}
	writers := f.kubectl("-n", "mixed-0", "get", "quota", "-o", "yaml", "--show-managed-fields")
	require.LessOrEqual(f.t, counted, size.MiB(podCount/teams*8000), writers)
	require.Less(f.t, len(admitted), podCount, "no quota was reached")
	return admitted
}

// preempt adds pods that outrank all the others, and waits until they all have room. They ask for a model, as the largest GPUs fill last.
func (f *fleet) preempt(count int) {
	var pods []corev1.Pod
	for i := range count {
		pods = append(pods, withClass("fleet-urgent", onAPIOnlyNodes(newPod(fmt.Sprint("urgent-", i), "memory=18Gi", "model=L4"))))
		pods[i].Namespace = "mixed-1"
	}
	before, began := len(f.pods(isBound))+len(f.pods(isUnbound)), time.Now()
	require.Len(f.t, f.create(pods), count)
	f.awaitProgress("each urgent pod has room", func() int {
		return count - len(f.pods(func(p corev1.Pod) bool {
			return p.Spec.PriorityClassName == "fleet-urgent" && isBound(p) && !inventory.IsPreempting(&p)
		}))
	})
	evicted := before + count - len(f.pods(isBound)) - len(f.pods(isUnbound))
	f.t.Logf("%d urgent pods had room after %s, and %d pods were evicted", count, time.Since(began).Round(time.Second), evicted)
	require.GreaterOrEqual(f.t, evicted, count/2, "the urgent pods hardly had to preempt")
}

// awaitSound waits until no GPU is overbooked and no pod waits that would fit, by mpsd's own arithmetic.
// In mode totals that can only be said of the nodes' totals, as these nodes refuse nothing.
func (f *fleet) awaitSound() (gpus map[string][]booking.GPU) {
	require.EventuallyWithT(f.t, func(t *assert.CollectT) {
		if f.mode == "totals" {
			f.checkTotals(t)
		} else {
			gpus = f.checkClaims(t)
		}
	}, 3*harness.Patience, time.Second)
	return gpus
}

func (f *fleet) checkClaims(t require.TestingT) map[string][]booking.GPU {
	cfg, nodes, booked := config.Default(), map[string][]booking.GPU{}, 0
	for name, gpus := range f.nodes {
		nodes[name] = slices.Clone(gpus)
	}
	claims, err := f.api.ResourceV1().ResourceClaims("").List(f.t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	for _, allocated := range claims.Items {
		parts := claim.Parts(&allocated)
		if len(parts) == 0 {
			continue
		}
		gpus := nodes[parts[0].Node]
		booking, err := claim.Booking(&allocated, gpus)
		require.NoError(t, err)
		require.NoError(t, claim.CheckCounted(&allocated, booking, gpus))
		asked, err := request.ParsePod(booking.Annotations)
		require.NoError(t, err)
		shares, err := placement.Place(gpus, cfg, placement.Ask{Pod: asked, Pinned: booking.GPUs})
		require.NoError(t, err, "the node would refuse %s", allocated.Name)
		placement.Book(gpus, shares)
		booked++
	}
	require.Equal(t, len(f.pods(isBound)), booked)
	checked := map[string]bool{}
	for _, p := range f.pods(isUnbound) {
		if checked[claim.TemplateName(p.Annotations)] {
			continue
		}
		checked[claim.TemplateName(p.Annotations)] = true
		asked, err := request.ParsePod(p.Annotations)
		require.NoError(t, err)
		for name, gpus := range nodes {
			require.False(t, placement.Fits(gpus, cfg, placement.Ask{Pod: asked}), "%s waits, but %v fits on %s", p.Name, p.Annotations, name)
		}
	}
	return nodes
}

func (f *fleet) checkTotals(t require.TestingT) {
	nodes, err := f.api.CoreV1().Nodes().List(f.t.Context(), metav1.ListOptions{LabelSelector: "api-only"})
	require.NoError(t, err)
	booked := map[string]booking.Load{}
	for _, p := range f.pods(isBound) {
		booked[p.Spec.NodeName] = booked[p.Spec.NodeName].Plus(inventory.Requested(&p))
	}
	waiting := f.pods(isUnbound)
	for _, n := range nodes.Items {
		var total booking.Load
		for _, g := range f.nodes[n.Name] {
			if g.Unusable == "" {
				total = total.Plus(booking.Load{Memory: g.Usable, Compute: 100})
			}
		}
		require.True(t, total.Holds(booked[n.Name]), "%s is overbooked", n.Name)
		for i := range waiting {
			p := &waiting[i]
			if total.Minus(booked[n.Name]).Holds(inventory.Requested(p)) {
				allowed, _ := nodeaffinity.GetRequiredNodeAffinity(p).Match(&n)
				require.False(t, allowed, "%s waits, but fits on %s", p.Name, n.Name)
			}
		}
	}
}

// fill has the real scheduler place the pods, and holds its every choice to mpsd's arithmetic.
func (f *fleet) fill(pods []corev1.Pod) (rate float64) {
	rate = f.schedule()
	nodes := f.awaitSound()
	require.NotEmpty(f.t, f.pods(isUnbound), "the fleet was never full")
	f.t.Logf("%d of %d admitted pods placed, %.1f a second", len(f.pods(isBound)), len(pods), rate)
	if f.mode == "totals" {
		return rate
	}
	var usable, used size.MiB
	for _, got := range f.report().GPUs {
		g := nodes[got.Node][slices.IndexFunc(nodes[got.Node], func(g booking.GPU) bool { return g.UUID == got.UUID })]
		require.Equal(f.t, g.Booked, booking.Load{Memory: got.BookedMiB, Compute: got.Compute, Shares: got.Shares})
		usable, used = usable+g.Usable, used+g.Booked.Memory
	}
	const largest = 16 << 10 // Of mixedPod's requests.
	slicedPods, sliced := inEqualSlices(f.t, nodes, pods, largest)
	f.t.Logf("shares put %.1f%% of GPU memory to use; equal slices of 16Gi or more would hold %d pods, and %.1f%%",
		100*float64(used)/float64(usable), slicedPods, 100*float64(sliced)/float64(usable))
	return rate
}

func smallFleet(c cluster) {
	f := newFleet(c, "dra")
	f.newSizes(10)
	f.fill(f.prepare(160))
	f.preempt(4)
	f.awaitSound()
}
