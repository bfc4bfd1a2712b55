//go:build node

package install

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

func TestDebIsInstalledUpgradedAndRemovedUnderClients(t *testing.T) {
	t.Parallel()
	testPackageLifecycle(t, []string{"dpkg", "--install", inside(artifact(t, ".deb"))}, []string{"dpkg", "--purge", "mpshare"})
}

// On Debian, rpm's database knows of no glibc.
func TestRPMIsInstalledUpgradedAndRemovedUnderClients(t *testing.T) {
	t.Parallel()
	install := []string{"rpm", "--upgrade", "--force", "--nodeps", inside(artifact(t, ".rpm"))}
	testPackageLifecycle(t, install, []string{"rpm", "--erase", "mpshare"})
}

func testPackageLifecycle(t *testing.T, install, remove []string) {
	onMachine(t, func(t *testing.T, m machine) {
		config := snapshot(t, m.path("/etc/containerd"))
		require.Contains(t, m.must(install...), "mpshare setup")
		require.Equal(t, "inactive", m.property("mpsd", "ActiveState"), "installing alone takes no GPU")
		m.setUp()
		require.NoFileExists(t, m.path("/etc/systemd/system/mpsd.service"), "the package's own unit is used")
		pods := runMainJob(t, m.Node)

		app := pods[0].Containers["app"]
		app.Spawn("gpu-client --alloc 1Gi --hold inf; echo client ended")
		app.AwaitLog("allocated=")
		processes := m.driver().GPUs[0].Processes
		for _, disturb := range [][]string{
			{"systemctl", "restart", "mpsd", "mpshare-nri"},
			{"sh", "-c", "systemctl stop mpsd mpshare-nri && systemctl start mpsd mpshare-nri"},
			{"systemctl", "kill", "--signal=KILL", "mpsd", "mpshare-nri"},
			install,
		} {
			pids := func() []string { return []string{m.property("mpsd", "MainPID"), m.property("mpshare-nri", "MainPID")} }
			old := pids()
			m.must(disturb...)
			m.Until("both daemons are new", func() bool {
				now := pids()
				return now[0] != old[0] && now[1] != old[1] && now[0] != "0" && now[1] != "0"
			})
			m.AwaitReady()
			m.AwaitHolders("triton-0", "triton-1")
			require.Equal(t, processes, m.driver().GPUs[0].Processes, "after %q", disturb)
			app.Must("gpu-client", "--alloc", "1Gi")
		}
		require.NotContains(t, app.Logs(), "client ended")

		refused := m.exec(append([]string{"MPSHARE_UNDO_TIMEOUT=0s"}, remove...)...)
		require.NotZero(t, refused.Code)
		require.Contains(t, refused.Stderr, `still held by pod "default/triton-0", pod "default/triton-1"`)
		require.Equal(t, processes, m.driver().GPUs[0].Processes)

		removeAll(m.Node, pods)
		m.must("systemctl", "stop", "mpsd") // Removing has to start it again.
		m.must(remove...)
		m.requireNoTrace(config)
	})
}

func TestTarballRunsConfinedAndIsRemoved(t *testing.T) {
	t.Parallel()
	tarball := inside(artifact(t, ".tar.gz"))
	onMachine(t, func(t *testing.T, m machine) {
		config := snapshot(t, m.path("/etc/containerd"))
		m.must("tar", "-C", "/usr/local", "--strip-components=1", "-xf", tarball)
		// The drivers before 580 need the most: a tmpfs that containers see, and a mount namespace.
		writeFile(t, m.path("/etc/mpshare/config.yaml"), "sharedShm: always\n")
		m.setUp()
		removeAll(m.Node, runMainJob(t, m.Node))
		requireConfined(t, m)

		t.Log("a server starts for another uid")
		pod := m.RunPod(harness.Pod{Annotations: harness.Ask("memory=4Gi")})
		app := pod.Run(harness.Container{UID: 1000})
		app.Must("gpu-client", "--alloc", "1Gi")
		require.Contains(t, app.Must("cat", "/proc/mounts"), "mpshare /dev/shm")
		pod.Remove()

		t.Log("the plugin stops a container that started while it was away, and says why")
		m.must("systemctl", "stop", "mpshare-nri")
		pod = m.RunPod(harness.Pod{Annotations: harness.Ask("memory=4Gi")})
		app = pod.Run(harness.Container{UID: 1000})
		m.must("systemctl", "start", "mpshare-nri")
		app.Wait()
		app.AwaitLog("mpshare: ")
		pod.Remove()

		t.Log("mpsd starts itself again to let go of the driver, and systemd keeps it")
		pid := m.property("mpsd", "MainPID")
		m.must("mpshare", "drain")
		require.Empty(t, m.driver().Holders)
		m.must("mpshare", "drain", "--undo")
		m.AwaitReady()
		require.Equal(t, pid, m.property("mpsd", "MainPID"))

		t.Log("the watchdog hears from both, and replaces them when they hang")
		for _, unit := range []string{"mpsd", "mpshare-nri"} {
			writeFile(t, m.path("/run/systemd/system/"+unit+".service.d/quick.conf"), "[Service]\nWatchdogSec=3\nWatchdogSignal=KILL\n")
			m.must("systemctl", "daemon-reload")
			m.must("systemctl", "restart", unit)
			pid, ping := m.property(unit, "MainPID"), m.property(unit, "WatchdogTimestampMonotonic")
			m.Until("it has pinged", func() bool { return m.property(unit, "WatchdogTimestampMonotonic") != ping })
			m.must("systemctl", "kill", "--signal=STOP", "--kill-whom=main", unit)
			m.Until("it is replaced", func() bool { return !slices.Contains([]string{pid, "0"}, m.property(unit, "MainPID")) })
			m.must("rm", "-r", "/run/systemd/system/"+unit+".service.d")
		}
		m.must("systemctl", "daemon-reload")
		m.must("systemctl", "restart", "mpsd", "mpshare-nri")
		m.AwaitReady()

		runMainJob(t, m.Node)
		m.must("/usr/local/share/mpshare/uninstall", "--timeout=0s", "--force")
		m.must("rm", "-r", "/etc/mpshare")
		m.requireNoTrace(config)
	})
}

// requireConfined checks that systemd has applied the units' limits, which it may skip in a container.
func requireConfined(t *testing.T, m machine) {
	const capSysAdmin, capNetAdmin = 21, 12
	for unit, lacks := range map[string]int{"mpsd": capNetAdmin, "mpshare-nri": capSysAdmin} {
		status := m.must("cat", "/proc/"+m.property(unit, "MainPID")+"/status")
		require.Contains(t, status, "NoNewPrivs:\t1", unit)
		require.Contains(t, status, "Seccomp:\t2", unit)
		_, bounds, _ := strings.Cut(status, "CapBnd:\t")
		capabilities, err := strconv.ParseUint(bounds[:16], 16, 64)
		require.NoError(t, err)
		require.Zero(t, capabilities>>lacks&1, unit)
	}
	write := m.exec("nsenter", "--mount", "--target", m.property("mpshare-nri", "MainPID"), "touch", "/etc/probe")
	require.Contains(t, write.Stderr, "Read-only file system")
}
