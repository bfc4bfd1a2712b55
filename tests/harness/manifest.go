package harness

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"
)

// Applied is what became of one pod of a manifest.
type Applied struct {
	*Sandbox
	// Containers has those that started, by name.
	Containers map[string]*Instance
	// Err is why the first container that didn't start did not.
	Err error
}

// Apply runs a manifest's pods in order, as kubelet would, and tries each container once.
// The manifest is a case of tests/cases, such as "two-halves", or a path. N replicas become
// pods NAME-0 to NAME-(N-1). Init containers must exit 0.
func (n *Node) Apply(manifest string) (pods []Applied) {
	n.t.Helper()
	if filepath.Ext(manifest) == "" {
		manifest = Path("tests/cases", manifest+".yaml")
	}
	text, err := os.ReadFile(manifest)
	require.NoError(n.t, err)
	for _, document := range regexp.MustCompile(`(?m)^---$`).Split(string(text), -1) {
		var o object
		require.NoError(n.t, yaml.Unmarshal([]byte(document), &o))
		if o.Spec.Template == nil {
			pods = append(pods, n.applyPod(o.Metadata.Name, o.Metadata.Namespace, o))
			continue
		}
		replicas := 1
		if o.Spec.Replicas != nil {
			replicas = *o.Spec.Replicas
		}
		for i := range replicas {
			pods = append(pods, n.applyPod(fmt.Sprintf("%s-%d", o.Metadata.Name, i), o.Metadata.Namespace, *o.Spec.Template))
		}
	}
	return pods
}

func (n *Node) applyPod(name, namespace string, o object) Applied {
	n.t.Helper()
	require.NotEmpty(n.t, o.Spec.Containers, "%s has no containers", name)
	pod := Applied{
		Sandbox:    n.RunPod(Pod{Name: name, Namespace: namespace, Annotations: o.Metadata.Annotations}),
		Containers: map[string]*Instance{},
	}
	for i, c := range append(o.Spec.InitContainers, o.Spec.Containers...) {
		container := Container{Name: c.Name, Image: c.Image, Command: append(c.Command, c.Args...), UID: c.SecurityContext.RunAsUser}
		for _, variable := range c.Env {
			container.Env = append(container.Env, variable.Name+"="+variable.Value)
		}
		instance, err := pod.TryRun(container)
		if err != nil {
			pod.Err = err
			break
		}
		pod.Containers[c.Name] = instance
		if i < len(o.Spec.InitContainers) {
			result := instance.Wait()
			require.Zero(n.t, result.Code, "init container %s: %s", c.Name, result)
		}
	}
	return pod
}

// object is the part of a Pod, a workload or a pod template that Apply acts on.
type object struct {
	Metadata struct {
		Name, Namespace string
		Annotations     map[string]string
	}
	Spec struct {
		Replicas                   *int
		Template                   *object
		InitContainers, Containers []struct {
			Name, Image     string
			Command, Args   []string
			Env             []struct{ Name, Value string }
			SecurityContext struct{ RunAsUser int64 }
		}
	}
}
