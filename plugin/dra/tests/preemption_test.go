//go:build node

package tests

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// exits has a file for each lingering pod that is to exit.
const exits = "/run/exits"

func withClass(class string, p corev1.Pod) corev1.Pod {
	p.Spec.PriorityClassName = class
	return p
}

// lingering outlasts its eviction until it is told to exit.
func lingering(p corev1.Pod) corev1.Pod {
	p.Spec.TerminationGracePeriodSeconds = new(int64(600))
	p.Spec.Containers[0].Command = []string{"sh", "-c", "until [ -e /exits/$HOSTNAME ]; do sleep 0.2; done"}
	p.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "exits", MountPath: "/exits"}}
	folder := &corev1.HostPathVolumeSource{Path: exits, Type: new(corev1.HostPathDirectoryOrCreate)}
	p.Spec.Volumes = []corev1.Volume{{Name: "exits", VolumeSource: corev1.VolumeSource{HostPath: folder}}}
	return p
}

func (c cluster) tellToExit(pod string) {
	require.NoError(c.t, errors.Join(os.MkdirAll(exits, 0o755), os.WriteFile(filepath.Join(exits, pod), nil, 0o644)))
}

func (c cluster) terminating() (names []string) {
	for _, p := range only(list[corev1.Pod](c, "pods"), func(p corev1.Pod) bool { return p.DeletionTimestamp != nil }) {
		names = append(names, p.Name)
	}
	return names
}

func (c cluster) awaitVictims(count int) (names []string) {
	c.t.Helper()
	c.Until("the victims are evicted", func() bool { names = c.terminating(); return len(names) >= count })
	require.Len(c.t, names, count)
	return names
}

// endVictim lets the last victim exit, and waits for the urgent pod.
func (c cluster) endVictim(victim string) {
	c.t.Helper()
	c.tellToExit(victim)
	exited := time.Now()
	c.kubectl("wait", "--for=condition=Ready", "pod/urgent", "--timeout=2m")
	c.t.Logf("the urgent pod ran %s after its victim was told to exit", time.Since(exited).Round(100*time.Millisecond))
}

func runningNames(c cluster) (names []string) {
	for _, p := range only(list[corev1.Pod](c, "pods"), func(p corev1.Pod) bool { return isRunning(p) && p.DeletionTimestamp == nil }) {
		names = append(names, p.Name)
	}
	return names
}

// urgentPod asks first for what a node's total has room for, and then for what it hasn't.
func urgentPod(t *testing.T, c cluster) {
	c.apply(workload("Deployment", withClass("low", lingering(newPod("low", "memory=20Gi"))), `"replicas": 5,`))
	for _, memory := range []string{"memory=8Gi", "memory=16Gi"} {
		c.Until("four low pods run", func() bool { return len(runningNames(c)) == 4 })
		before := runningNames(c)
		c.apply(toJSON(withClass("urgent", newPod("urgent", memory))))
		victim := c.awaitVictims(1)[0]
		c.endVictim(victim)
		c.Until("the victim has gone", func() bool { return len(c.terminating()) == 0 })
		require.ElementsMatch(t, append(slices.DeleteFunc(before, func(name string) bool { return name == victim }), "urgent"), runningNames(c))
		c.kubectl("delete", "pod", "urgent")
	}
	require.Empty(t, c.kubectl("get", "pods", "--field-selector=status.phase=Failed", "-o", "name"))
	c.awaitEvent("low-", "SharePreempted", "for a pod of priority 1000000")
}

func nobodyInVain(t *testing.T, c cluster) {
	c.apply(workload("Deployment", withClass("low", newPod("guarded", "memory=21Gi")), `"replicas": 3,`),
		toJSON(withClass("low", lingering(newPod("free", "memory=21Gi")))))
	c.awaitPods(4, 0)
	c.kubectl("create", "poddisruptionbudget", "guarded", "--selector=app=guarded", "--min-available=3")
	c.kubectl("wait", "--for=jsonpath={.status.currentHealthy}=3", "poddisruptionbudget/guarded")
	before := runningNames(c)

	greedy := withClass("urgent", newPod("greedy", "memory=2Gi"))
	greedy.Spec.Containers[0].Resources.Requests = corev1.ResourceList{"cpu": resource.MustParse("1000")}
	c.apply(toJSON(greedy), toJSON(withClass("patient", newPod("patient", "memory=8Gi"))),
		toJSON(withClass("urgent", newPod("two", "memory=2Gi", "gpus=2"))))
	for _, name := range []string{"patient", "two"} { // In mode totals either may be bound, and then hears it from the node.
		c.Until(name+" is told why it waits", func() bool {
			return strings.Contains(c.kubectl("get", "events", "--field-selector=involvedObject.name="+name), "mpshare: no-capacity")
		})
	}
	require.ElementsMatch(t, before, runningNames(c))
	c.kubectl("delete", "pod", "patient", "two")

	// The controller has been through those by the time that it gets to this one.
	c.apply(toJSON(withClass("urgent", newPod("urgent", "memory=4Gi"))))
	require.Equal(t, []string{"free"}, c.awaitVictims(1))
	c.endVictim("free")
	require.ElementsMatch(t, append(before[1:], "urgent"), runningNames(c))
	c.kubectl("delete", "poddisruptionbudget", "guarded")
}

// roomIsKept has lower pods that wait for the room which the first victim leaves, while the second takes its time.
func roomIsKept(t *testing.T, c cluster, leader *program) {
	gpu := "uuid=" + nodeFile(t, "l4x4").GPUs[0].UUID
	var lows []string
	for _, name := range []string{"one", "two", "three"} {
		lows = append(lows, toJSON(withClass("low", lingering(newPod(name, "memory=7Gi", gpu)))))
	}
	c.apply(lows...)
	c.awaitPods(3, 0)
	c.apply(toJSON(withClass("low", newPod("next", "memory=7Gi", gpu))),
		toJSON(withClass("urgent", newPod("urgent", "memory=14Gi", gpu))))
	victims := c.awaitVictims(2)
	c.kill(leader)
	c.tellToExit(victims[0])
	c.apply(pod("too-large", "memory=200Gi"))
	c.awaitEvent("too-large", "ShareRefused", "no-such-gpu") // So the other replica leads.
	require.Equal(t, victims[1:], c.terminating())
	exited := time.Now()
	c.endVictim(victims[1])
	c.Until("kubelet was told to try the pod again after the last victim's exit", func() bool {
		at := c.kubectl("get", "pod", "urgent", "-o", `jsonpath={.metadata.annotations.scheduler\.mpshare\.dev/woken}`)
		woken, err := time.Parse(time.RFC3339Nano, at)
		return err == nil && woken.After(exited)
	})
	require.Len(t, runningNames(c), 2)
	require.NotContains(t, runningNames(c), "next")
	require.Len(t, only(list[corev1.Event](c, "events", "--field-selector=reason=SharePreempted"), func(e corev1.Event) bool {
		return slices.Contains([]string{"one", "two", "three"}, e.InvolvedObject.Name)
	}), 2)
}
