//go:build node

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/tests/harness"
)

const (
	ledgerDir = "/run/mpshare/ledger"
	backupDir = "/run/mpshare-backup"
)

func recordsIn(t require.TestingT, dir string) []string {
	records, err := filepath.Glob(dir + "/[0-9a-f]*.json")
	require.NoError(t, err)
	return records
}

// The pod is given the key in containerd's eyes, and its record is written as the release that knew the key would have.
func TestAKeyOfALaterReleaseSurvivesARollback(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		pod := askingPod(n, "web", "app.memory=4Gi", "later=1")
		holder := api.Holder{Kind: api.KindPod, ID: pod.UID, Namespace: pod.Namespace, Name: pod.Name}
		_, err := n.API.Book(n.Context(), api.BookRequest{
			Holder: holder, Sandbox: api.Sandbox{ID: pod.ID, PID: pod.PID()}, Annotations: harness.Ask("app.memory=4Gi"), Container: "app",
		})
		require.NoError(t, err)
		n.Stop(harness.MPSD)
		n.Must("sed", "-i", `s|"annotations":{|&"mpshare.dev/later":"1",|`, recordsIn(t, ledgerDir)[0])
		n.Start(harness.MPSD)
		n.AwaitReady()
		client, helper := runClient(pod, "1Gi"), pod.Run(harness.Container{Name: "helper"})

		for _, lost := range [][]string{nil, {ledgerDir}, {ledgerDir, backupDir}} {
			n.Stop(harness.Plugin)
			n.Stop(harness.MPSD)
			n.Must("rm", append([]string{"-rf"}, lost...)...)
			n.Start(harness.MPSD)
			n.Start(harness.Plugin)
			assert.EqualValues(t, 4096, n.AwaitReady().GPUs[0].BookedMiB, lost)
			requireUninterrupted(t, n, client)
			require.True(t, helper.Running(), lost)
			client.Stop()
			client = runClient(pod, "1Gi")
		}
	})
}

func TestAChangeOfSkipContainersStopsNoSidecar(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		pod := askingPod(n, "web", "memory=4Gi")
		sidecar := pod.Run(harness.Container{Name: "istio-proxy"})
		n.Reconfigure("skipContainers: [fluent-bit]")
		for _, daemon := range []harness.Daemon{harness.Plugin, harness.MPSD, harness.Containerd} {
			n.Restart(daemon)
			n.AwaitReady()
			require.True(t, sidecar.Running(), daemon)
		}
		assert.NotEmpty(t, grantedGPUs(askingPod(n, "new", "memory=1Gi").RunEventually(harness.Container{Name: "istio-proxy"})))

		n.Crash(harness.Plugin)
		n.Crash(harness.MPSD)
		missed := askingPod(n, "missed", "memory=1Gi").Run(harness.Container{Name: "istio-proxy"})
		n.Must("touch", "/etc/mpshare/config.yaml") // As in each new pod of the chart.
		n.Start(harness.Plugin)
		assert.Contains(t, missed.Wait().Stdout, "plugin was away")

		// The first release records no lists.
		n.Stop(harness.Plugin)
		require.NoError(t, os.Remove("/run/mpshare/"+api.ReportsFile))
		n.Start(harness.Plugin)
		n.Start(harness.MPSD)
		n.AwaitReady()
		assert.True(t, sidecar.Running())
	})
}

func TestWhatWasRunningWinsOverANewcomer(t *testing.T) {
	onNode(t, harness.Options{GPUs: "l4x4"}, func(t *testing.T, n *harness.Node) {
		gpus := n.Status().GPUs
		client := runClient(askingPod(n, "web", "memory=20Gi", "uuid="+gpus[0].UUID), "1Gi")
		job := startHostJob(t, n, "mpshare", "run", "--user=0", "--name=job", "--memory=20Gi", "--uuid="+gpus[1].UUID, "--", "sleep", "inf")
		n.Until("the job runs", func() bool { return len(shareOf(n.Status(), "job").Running) > 0 })
		n.Stop(harness.Plugin)

		for _, lost := range []string{ledgerDir, "/run/mpshare"} {
			n.Stop(harness.MPSD)
			n.Exec("rm", "-rf", lost) // It fails on mpsd's mounts.
			require.NoDirExists(t, ledgerDir)
			n.Start(harness.MPSD)
			n.AwaitHolders("job", "web")
			if lost == ledgerDir {
				n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.False(c, status.Starting) })
				for _, gpu := range gpus[:2] {
					newcomer := n.Exec("mpshare", "run", "--user=0", "--memory=8Gi", "--uuid="+gpu.UUID, "true")
					assert.Contains(t, newcomer.Stderr, "no-capacity")
				}
			}
		}
		n.Start(harness.Plugin)
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) { assert.True(c, status.Plugin.Connected) })
		requireUninterrupted(t, n, client)

		n.Must("rm", "-r", ledgerDir, backupDir)
		n.Until("mpsd has written them again", func() bool { return len(recordsIn(t, ledgerDir))+len(recordsIn(t, backupDir)) == 4 })
		client.Pod.Remove()
		require.NoError(t, job.Process.Signal(os.Interrupt))
		job.end()
		n.AwaitHolders()
		assert.NoDirExists(t, backupDir)
	})
}

func TestGrantlessContainersAreReportedOnceEach(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		exits := func(name string) harness.Container { return harness.Container{Name: name, Command: []string{"true"}} }
		askingPod(n, "granted", "memory=1Gi").Run(exits("app")).Wait()
		missOne := func(name string) {
			n.Crash(harness.Plugin)
			job := askingPod(n, name, "memory=4Gi")
			job.Run(exits("istio-proxy")).Wait()
			require.Zero(t, job.Run(exits("app")).Wait().Code)
			job.Stop()
		}
		awaitCount := func(count string) {
			n.Eventually(func(c *assert.CollectT) {
				_, metrics := httpGet(c, mpsdURL+"/metrics")
				assert.Contains(c, metrics, "\nmpshare_ungranted_containers_total "+count+"\n")
			})
		}
		missOne("first")
		askingPod(n, "server", "memory=4Gi").Run(harness.Container{})
		n.Start(harness.Plugin)
		awaitCount("2")

		missOne("second")
		n.Restart(harness.MPSD)
		n.Start(harness.Plugin)
		awaitCount("1")
		log := n.Log(harness.MPSD)
		assert.Equal(t, 3, strings.Count(log, "a container started without its share"))
		assert.Equal(t, 2, strings.Count(log, "ran with no GPU and exited with status 0"))
	})
}

// stall makes reading a process's stat block, as it does while the process is stuck in an exec.
func stall(t *testing.T, pid int) (resume func()) {
	fifo, stat := fmt.Sprint("/run/stalled-", pid), fmt.Sprintf("/proc/%d/stat", pid)
	content, err := os.ReadFile(stat)
	require.NoError(t, err)
	require.NoError(t, unix.Mkfifo(fifo, 0o644))
	require.NoError(t, unix.Mount(fifo, stat, "", unix.MS_BIND, ""))
	return func() {
		require.NoError(t, unix.Unmount(stat, unix.MNT_DETACH))
		require.NoError(t, os.WriteFile(fifo, content, 0o644))
	}
}

func TestAGrantlessContainerIsStoppedThoughItCouldNotBeReadAtFirst(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		n.Crash(harness.Plugin)
		missed := askingPod(n, "missed", "memory=1Gi").Run(harness.Container{})
		resume := stall(t, missed.PID())
		n.Start(harness.Plugin)
		n.AwaitReady()
		resume()
		assert.Contains(t, missed.Wait().Stdout, "plugin was away")
	})
}
