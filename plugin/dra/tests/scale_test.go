//go:build node && scale

package tests

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"mpshare.dev/mpshare/tests/harness"
)

func TestScale(t *testing.T) {
	const nodes, pods = 200, 2000
	harness.Run(t, harness.Options{Kubernetes: true}, func(t *testing.T, n *harness.Node) {
		c := cluster{n, t}
		_, webhook := c.install()
		c.start(webhook)
		rate := fleet(t, c, nodes, pods)

		var plain []corev1.Pod
		for i := range pods {
			plain = append(plain, onAPIOnlyNodes(newPod(fmt.Sprint("plain-", i))))
		}
		c.kubectl("delete", "--raw", "/api/v1/namespaces/mixed/pods?fieldSelector=spec.nodeName%3D") // Or they would be tried first.
		_, plainRate := c.schedule("plain", plain)
		t.Logf("pods scheduled a second: %.1f with shares, %.1f plain", rate, plainRate)
	})
}
