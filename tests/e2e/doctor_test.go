//go:build node

package e2e

import (
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

// awaitDiagnosis waits until doctor gives these codes and no other, and returns what it says of them.
func awaitDiagnosis(n *harness.Node, status int, codes ...string) (said string) {
	n.Eventually(func(c *assert.CollectT) {
		result := n.Exec("mpshare", "doctor", "-o", "json")
		var report harness.DoctorReport
		require.NoError(c, json.Unmarshal([]byte(result.Stdout), &report), result)
		var found []string
		said = ""
		for _, check := range report.Checks {
			for _, finding := range check.Findings {
				if finding.Code == "engine-not-registered" { // It depends on whether this machine has podman on PATH.
					continue
				}
				assert.NotEmpty(c, finding.Cause, finding.Code)
				assert.NotEmpty(c, finding.Remedy, finding.Code)
				found, said = append(found, finding.Code), said+finding.Cause+"\n"+finding.Remedy+"\n"
			}
		}
		assert.ElementsMatch(c, codes, slices.Compact(found), said)
		assert.Equal(c, status, result.Code, said)
		assert.Equal(c, status == 0, report.OK)
	})
	return said
}

func awaitHealth(n *harness.Node) { awaitDiagnosis(n, 0) }

func writeNodeFile(t *testing.T, path, content string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o644))
}

// listenLike stands in for another program's socket until the test ends.
func listenLike(t *testing.T, path string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	socket, err := net.Listen("unix", path)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, socket.Close()) })
}

func TestDoctorPassesOnASoundNode(t *testing.T) {
	for name, options := range map[string]harness.Options{
		"MIG, on Talos":      {GPUs: "h100-mig", Layout: "talos-1.12"},
		"the GPU Operator's": {GPUs: "mixed", Layout: "operator", Config: "pools: per-model"},
		"an old driver":      {GPUs: "rtx2080ti"},
	} {
		t.Run(name, func(t *testing.T) {
			onNode(t, options, func(t *testing.T, n *harness.Node) {
				app := runClient(askingPod(n, "web", "memory=2Gi"), "1Gi")
				pools := n.Status().Pools
				awaitHealth(n)
				require.Contains(t, n.Must("mpshare", "doctor"), "ok    mps-server ")

				n.Stop(harness.MPSD)
				awaitDiagnosis(n, 1, "mpsd-down")
				n.Start(harness.MPSD)
				require.ElementsMatch(t, pools, n.AwaitReady().Pools)
				requireUninterrupted(t, n, app)
			})
		})
	}
}

// startFaults show when the driver is opened. The next test has the simulator's other faults.
var startFaults = []struct {
	fault, code, words string
	status             int
	// inTrial means that doctor also finds it while mpsd is down.
	inTrial bool
}{
	{"server-fails out-of-luck", "mps-server-fails", "out-of-luck", 1, true},
	{"server-silent", "mps-server-silent", "dmesg", 1, true},
	{"not-loaded", "driver-not-loaded", "load it", 1, true},
	{"version-mismatch", "driver-mismatch", "reboot", 1, true},
	{"no-device", "driver-no-gpu", "no GPU", 1, true},
	{"memory-unsupported", "gpu-no-memory-figure", "GPU 0", 1, true},
	{"mode-refused", "compute-mode", "exclusiveMode: false", 1, false},
}

func TestDoctorNamesAFaultAtTheStart(t *testing.T) {
	onNode(t, harness.Options{}, func(_ *testing.T, n *harness.Node) {
		for _, tc := range startFaults {
			n.Subtest(tc.fault, func(t *testing.T, n *harness.Node) {
				n.Must("mpshare", "drain")
				n.Fault(strings.Fields(tc.fault)...)
				if tc.inTrial {
					n.Stop(harness.MPSD)
					assert.Contains(t, awaitDiagnosis(n, 1, "mpsd-down", tc.code), tc.words)
					assert.Empty(t, driverState(t, n).Holders, "the trial has left something running")
					n.Start(harness.MPSD)
				}
				n.Until("the drain is undone", func() bool { return n.Exec("mpshare", "drain", "--undo").Code == 0 })
				assert.Contains(t, awaitDiagnosis(n, tc.status, tc.code), tc.words)
				n.Must("gpusim", "clear")
			})
		}
	})
}

func TestDoctorNamesAFaultOfARunningNode(t *testing.T) {
	restartServer := func(t *testing.T, n *harness.Node) { signal(t, n.Status().Pools[0].ServerPID, syscall.SIGKILL) }
	for _, tc := range []struct {
		fault  string
		then   func(*testing.T, *harness.Node)
		status int
		codes  []string
		words  string
	}{
		{"server-hangs", restartServer, 1, []string{"mps-server-stuck"}, "nvidia-smi"},
		{"server-slow 1s", restartServer, 0, nil, ""},
		{"server-fault", nil, 1, []string{"mps-server-fault"}, "fatal GPU fault"},
		{"gpu-lost --gpu 2", nil, 1, []string{"gpu-lost"}, "GPU 2 (NVIDIA L4)"},
		{"xid 48 --gpu 1", nil, 1, []string{"gpu-xid"}, "Xid 48"},
		{"process-memory-unknown", func(_ *testing.T, n *harness.Node) { runClient(askingPod(n, "", "memory=2Gi"), "1Gi") },
			0, []string{"process-memory-unknown"}, "watchdog"},
	} {
		t.Run(tc.fault, func(t *testing.T) {
			onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
				n.Fault(strings.Fields(tc.fault)...)
				if tc.then != nil {
					tc.then(t, n)
				}
				assert.Contains(t, awaitDiagnosis(n, tc.status, tc.codes...), tc.words)
			})
		})
	}
}

func TestDoctorNamesWhatIsMissingOrDown(t *testing.T) {
	onNode(t, harness.Options{NoDriver: true}, func(_ *testing.T, n *harness.Node) {
		n.Subtest("the driver", func(_ *testing.T, n *harness.Node) {
			awaitDiagnosis(n, 1, "driver-missing")
			n.InstallDriver()
			awaitHealth(n)
		})
		for _, program := range []string{"nvidia-cuda-mps-server", "nvidia-cuda-mps-control"} {
			n.Subtest(program, func(t *testing.T, n *harness.Node) {
				n.Must("mv", "/usr/bin/"+program, "/usr/bin/away")
				assert.Contains(t, awaitDiagnosis(n, 1, "mps-program-missing"), program)
				n.Must("mv", "/usr/bin/away", "/usr/bin/"+program)
				awaitHealth(n)
			})
		}
		for daemon, code := range map[harness.Daemon]string{harness.Plugin: "plugin-down", harness.Containerd: "containerd-down"} {
			n.Subtest(string(daemon), func(_ *testing.T, n *harness.Node) {
				n.Stop(daemon)
				awaitDiagnosis(n, 1, code)
				n.Start(daemon)
				awaitHealth(n)
			})
		}
		n.Subtest("a host with no containerd needs no plugin", func(_ *testing.T, n *harness.Node) {
			n.Stop(harness.Plugin)
			n.Stop(harness.Containerd)
			awaitHealth(n)
			n.Start(harness.Containerd)
			n.Start(harness.Plugin)
			n.AwaitReady()
		})
		n.Subtest("a frozen mpsd", func(_ *testing.T, n *harness.Node) {
			n.Freeze(harness.MPSD)
			defer n.Thaw(harness.MPSD)
			awaitDiagnosis(n, 1, "mpsd-not-answering")
		})
		n.Subtest("a config that mpsd won't start with", func(t *testing.T, n *harness.Node) {
			writeNodeFile(t, "/etc/mpshare/config.yaml", "placment: pack")
			n.Stop(harness.MPSD)
			assert.Contains(t, awaitDiagnosis(n, 1, "config-invalid"), "placement")
			writeNodeFile(t, "/etc/mpshare/config.yaml", "gpus: [0, 7]")
			n.Start(harness.MPSD)
			awaitDiagnosis(n, 0, "config-gpus-unmatched")
			n.Reconfigure("gpus: all")
		})
		n.Subtest("a drain", func(_ *testing.T, n *harness.Node) {
			n.Must("mpshare", "drain")
			awaitDiagnosis(n, 1, "gpu-drained")
		})
		n.Stop(harness.MPSD)
		for code, command := range map[string][]string{
			"pid-namespace": {"unshare", "--pid", "--mount-proc", "--kill-child", "mpsd"},
			"gate-missing":  {"mpsd", "-hook-dir", "/opt/elsewhere"},
		} {
			n.Subtest(code, func(t *testing.T, n *harness.Node) {
				mpsd := startHostJob(t, n, command[0], command[1:]...)
				awaitDiagnosis(n, 1, code, "gpu-drained")
				require.NoError(t, mpsd.Process.Kill())
				mpsd.end()
			})
		}
	})
}

func TestDoctorReadsContainerdsSettings(t *testing.T) {
	const dropIn, nri = "/etc/containerd/conf.d/mpshare.toml", `[plugins."io.containerd.nri.v1.nri"]` + "\n"
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		for _, tc := range []struct {
			toml, code string
			status     int
		}{
			{nri + "disable_connections = true", "nri-disabled", 1},
			{nri + `plugin_request_timeout = "300ms"`, "nri-timeout-short", 0},
			{nri + "default_validator = {enable = true, reject_oci_hook_adjustment = true}", "nri-rejects-hooks", 1},
			{`plugins."io.containerd.cri.v1.runtime".cdi_spec_dirs = ["/etc/cdi"]`, "containerd-cdi-disabled", 1},
			{"[unfinished", "containerd-config-unreadable", 0},
		} {
			writeNodeFile(t, dropIn, "version = 3\n"+tc.toml)
			awaitDiagnosis(n, tc.status, tc.code)
		}

		writeNodeFile(t, dropIn, "version = 3\n"+nri+"disable = true")
		n.Restart(harness.Containerd)
		assert.Contains(t, awaitDiagnosis(n, 1, "nri-disabled"), "/etc/containerd/config.toml")
		require.NoError(t, os.Remove(dropIn))
		awaitDiagnosis(n, 1, "containerd-not-restarted")
		n.Restart(harness.Containerd)
		awaitHealth(n)
	})
}

func TestDoctorNamesOtherUsersOfTheGPUs(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(_ *testing.T, n *harness.Node) {
		n.Subtest("NVIDIA's device plugin", func(t *testing.T, n *harness.Node) {
			listenLike(t, "/var/lib/kubelet/device-plugins/nvidia-gpu.sock")
			assert.Contains(t, awaitDiagnosis(n, 1, "device-plugin-clash"), "`gpus`")
			n.Reconfigure("gpus: [1, 2, 3]")
			awaitHealth(n)
		})
		n.Reconfigure("pools: shared")
		n.Subtest("NVIDIA's DRA driver", func(t *testing.T, n *harness.Node) {
			listenLike(t, "/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock")
			awaitDiagnosis(n, 0, "other-dra-driver")
		})
		n.Subtest("another MPS daemon", func(t *testing.T, n *harness.Node) {
			other := startHostJob(t, n, "env", "CUDA_MPS_PIPE_DIRECTORY=/run/other-mps", "CUDA_MPS_LOG_DIRECTORY=/run",
				"nvidia-cuda-mps-control", "-f")
			awaitDiagnosis(n, 0, "other-mps-daemon")
			require.NoError(t, other.Process.Kill())
			other.end()
		})
		n.Subtest("a container's process is not taken for containerd", func(_ *testing.T, n *harness.Node) {
			namesake := n.RunPod(harness.Pod{HostPID: true}).Run(harness.Container{
				Command: []string{"sh", "-c", "echo -n containerd >/proc/self/comm; echo named; sleep inf & wait"},
			})
			namesake.AwaitLog("named")
			n.Stop(harness.Containerd)
			awaitDiagnosis(n, 1, "containerd-down")
			n.Start(harness.Containerd)
			n.AwaitReady()
		})
		n.Subtest("a graphics program", func(t *testing.T, n *harness.Node) {
			_, end := hostClient(t, n, "--graphics", "--alloc", "2Gi")
			defer end()
			awaitDiagnosis(n, 0, "process-outside-shares")
		})
		n.Subtest("a CUDA program that came first", func(t *testing.T, n *harness.Node) {
			withoutMpshare(n, func() { hostClient(t, n, "--alloc", "20Gi") })
			assert.Contains(t, awaitDiagnosis(n, 0, "gpu-in-use"), `"gpu-client"`)
		})
	})
}

func TestDoctorsBundleHasNoSecrets(t *testing.T) {
	const secret = "hunter2-7f3a"
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		writeNodeFile(t, "/etc/containerd/conf.d/auth.toml",
			"version = 3\n"+`plugins."io.containerd.cri.v1.images".registry.configs."localhost".auth.password = "`+secret+`"`)
		require.Contains(t, n.Must("containerd", "config", "dump"), secret)
		annotations := harness.Ask("memory=2Gi")
		annotations["example.com/token"] = secret
		n.RunPod(harness.Pod{Name: "web", Annotations: annotations}).Run(harness.Container{Env: []string{"TOKEN=" + secret}})
		n.Must("mpshare", inShare("true", "--password="+secret)...)

		path := filepath.Join(t.TempDir(), "a bundle.tar.gz")
		n.Must("env", "TOKEN="+secret, "mpshare", "doctor", "--bundle", path)
		for _, name := range []string{
			"doctor.json", "status.json", "containerd.json", "system.txt", "mpsd.log", "mpshare-nri.log", "mps-shared.log",
		} {
			assert.NotEmpty(t, n.Must("tar", "-xzOf", path, "mpshare-doctor/"+name), name)
		}
		whole := n.Must("tar", "-xzOf", path)
		assert.Contains(t, whole, `"pod": "web"`)
		assert.NotContains(t, whole, secret)

		again := n.Exec("mpshare", "doctor", "--bundle="+path)
		assert.Equal(t, 1, again.Code)
		assert.Contains(t, again.Stderr, "name another file")

		writeNodeFile(t, "/etc/containerd/conf.d/auth.toml", `password = "`+secret) // An error could quote this line.
		broken := n.Must("bash", "-c", "set -o pipefail; mpshare doctor --bundle - | tar -xzO")
		assert.Contains(t, broken, "containerd-config-unreadable")
		assert.NotContains(t, broken, secret)
	})
}
