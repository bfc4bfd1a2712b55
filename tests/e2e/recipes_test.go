//go:build node

package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"mpshare.dev/mpshare/tests/harness"
)

// standIns take the place of the programs that the examples run. Each takes memory as its program does.
var standIns = map[string]string{
	"vllm": `fraction=0.9
while [ $# -gt 0 ]; do [ "$1" = --gpu-memory-utilization ] && fraction=$2; shift; done
echo "starting with $fraction"
exec gpu-client --as vllm --fraction "$fraction"`,
	"python3": `exec gpu-client --as jax`,
	// Two tasks, each on one GPU. The first fits in 8Gi, and the second doesn't.
	"ray": `CUDA_VISIBLE_DEVICES=0 gpu-client --as pytorch --alloc 7Gi && CUDA_VISIBLE_DEVICES=1 gpu-client --as pytorch --alloc 9Gi`,
}

// recipe is one of the example pods, whose command the docs show.
type recipe struct {
	annotations map[string]string
	command     []string
	mounts      []harness.Mount
}

func readRecipe(t *testing.T, name string) recipe {
	var example struct {
		Metadata struct{ Annotations map[string]string }
		Spec     struct{ Containers []struct{ Command []string } }
	}
	require.NoError(t, yaml.Unmarshal([]byte(checkoutFile(t, "configs/examples/recipes/"+name+".yaml")), &example))
	r := recipe{annotations: example.Metadata.Annotations, command: example.Spec.Containers[0].Command}
	require.Contains(t, checkoutFile(t, "docs/recipes.md"), r.command[len(r.command)-1])
	for program, script := range standIns {
		path := filepath.Join(t.TempDir(), program)
		require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\n"+script+"\n"), 0o755))
		r.mounts = append(r.mounts, harness.Mount{From: path, To: "/usr/bin/" + program})
	}
	return r
}

func (r recipe) run(pod *harness.Sandbox, command ...string) harness.Result {
	return pod.Run(harness.Container{Command: command, Mounts: r.mounts}).Wait()
}

func TestRecipesOnAnH200(t *testing.T) {
	onNode(t, harness.Options{GPUs: "h200"}, func(_ *testing.T, n *harness.Node) {
		n.Subtest("512Mi starts PyTorch, and status says how", func(t *testing.T, n *harness.Node) {
			app := askingPod(n, "small", "memory=512Mi").Run(harness.Container{})
			require.Contains(t, app.Must("gpu-client", "--as", "pytorch", "--libraries", "--alloc", "64Mi"), "sms=70 ")
			withEverySM := app.Exec("env", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=100", "gpu-client", "--as", "pytorch")
			require.Contains(t, withEverySM.Stderr, "OUT_OF_MEMORY")

			share := shareOf(n.Status(), "small")
			require.Equal(t, []int{0, 54, 100}, []int{share.Compute, share.Ceiling, share.CeilingLoweredFrom})
			require.Regexp(t, `512Mi .* 54% \(lowered from 100%\) .*\nA ceiling is lowered when`, n.Must("mpshare", "status"))
		})

		for _, name := range []string{"vllm", "jax"} {
			for _, keys := range []string{"memory=4Gi", "memory=4Gi compute=50", "memory=1Gi", "memory=3700Mi", "fraction=0.5"} {
				n.Subtest(name+" starts with "+keys, func(t *testing.T, n *harness.Node) {
					r, pod := readRecipe(t, name), askingPod(n, "", strings.Fields(keys)...)
					result := r.run(pod, r.command...)
					require.Zero(t, result.Code, result)
					require.NotContains(t, result.Stdout, "allocated=0Mi")
					pod.Remove()
				})
			}
		}
	})
}

func TestRecipes(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		page := checkoutFile(t, "docs/recipes.md")

		n.Subtest("vLLM takes its fraction from the grant", func(t *testing.T, n *harness.Node) {
			r := readRecipe(t, "vllm")
			pod := n.RunPod(harness.Pod{Annotations: r.annotations})
			require.Contains(t, r.run(pod, "vllm", "serve").Stdout, "vLLM wants")
			result := r.run(pod, r.command...)
			require.Zero(t, result.Code, result)
			require.Contains(t, result.Stdout, "starting with 0.474")
			pod.Remove()
		})

		n.Subtest("Ray's one-GPU tasks keep a limit", func(t *testing.T, n *harness.Node) {
			r := readRecipe(t, "ray-worker")
			pod := n.RunPod(harness.Pod{Annotations: r.annotations})
			unlimited := r.run(pod, "ray", "start")
			require.Zero(t, unlimited.Code, unlimited)
			result := r.run(pod, r.command...)
			require.Contains(t, result.Stdout, "allocated=7168Mi")
			require.Contains(t, result.Stdout, "OUT_OF_MEMORY")
			pod.Remove()
		})

		n.Subtest("the watchdog holds a task that sees one GPU of two", func(t *testing.T, n *harness.Node) {
			neighbour, pod := askingPod(n, "", "memory=14Gi", "gpus=all"), askingPod(n, "", "memory=8Gi", "gpus=2")
			neighbour.Run(harness.Container{})
			task := []string{"env", "CUDA_VISIBLE_DEVICES=1", "gpu-client", "--alloc", "12Gi", "--hold", "inf"}
			result := pod.Run(harness.Container{Command: task}).Wait()
			require.Contains(t, result.Stdout, "allocated=12288Mi")
			require.Contains(t, result.Stdout, "mpshare: overrun: ")
			neighbour.Remove()
			pod.Remove()
		})

		line := regexp.MustCompile(`(?m)^.*>> /etc/environment$`).FindString(page)
		require.NotEmpty(t, line)

		n.Subtest("one line gives a container's login its share", func(t *testing.T, n *harness.Node) {
			app := askingPod(n, "", "memory=4Gi").Run(harness.Container{})
			login := func(alloc string) harness.Result {
				return app.Exec("sh", "-c", "env -i $(cat /etc/environment) $(which gpu-client) --alloc "+alloc)
			}
			require.Contains(t, login("1Gi").Stderr, "UNAVAILABLE")
			app.Must("sh", "-c", line)
			require.Contains(t, login("3Gi").Stdout, "mps=true")
			require.Contains(t, login("5Gi").Stderr, "OUT_OF_MEMORY")
		})

		n.Subtest("PAM reads what that line writes", func(t *testing.T, n *harness.Node) {
			installHostClient(n)
			login := `; env -i su --login --command '/usr/local/bin/gpu-client --alloc 3Gi; /usr/local/bin/gpu-client --alloc 5Gi'`
			result := n.Exec("mpshare", inShare("sh", "-c", line+login)...)
			require.Contains(t, result.Stdout, "mps=true", result)
			require.Contains(t, result.Stderr, "OUT_OF_MEMORY")
		})

		n.Subtest("NCCL's ranks get different GPUs", func(t *testing.T, n *harness.Node) {
			nextRank := func() string { return grantedGPUs(smallPods(n)().RunEventually(harness.Container{})) }
			both := askingPod(n, "", "memory=4Gi", "gpus=2").Run(harness.Container{})
			device := regexp.MustCompile(`device=\S+`)
			require.NotEqual(t, device.FindString(both.Must("gpu-client")), device.FindString(both.Must("gpu-client", "--device", "1")))
			require.Equal(t, nextRank(), nextRank(), "under pack")
			n.Reconfigure("placement: spread")
			require.NotEqual(t, nextRank(), nextRank(), "under spread")
		})
	})
}
