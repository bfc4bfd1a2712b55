//go:build vm

// Package vm tests the .deb on a booted Debian, with systemd as pid 1, cgroup v2 and the systemd
// cgroup driver. The test boots the guest, and runs a copy of itself there before and after a reboot.
package vm

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

// bootVariable tells the copy in the guest which boot it is in.
const bootVariable = "VM_BOOT"

func TestBootedHost(t *testing.T) {
	switch os.Getenv(bootVariable) {
	case "first":
		firstBoot(t)
	case "second":
		secondBoot(t)
	default:
		runtime.LockOSThread() // Pdeathsig follows the thread, not the process.
		q := startQEMU(t)
		q.runTest("first")
		q.send("systemctl reboot")
		q.runTest("second")
		require.NotRegexp(t, "FAILED|ordering cycle|stop job is running", q.console(), "a boot or the shutdown was not clean")
	}
}

type qemu struct {
	t        *testing.T
	commands io.Writer
	output   *bufio.Scanner
	dir      string
}

func startQEMU(t *testing.T) qemu {
	self, err := os.Executable()
	require.NoError(t, err)
	dir := t.TempDir()
	cmd := exec.CommandContext(t.Context(), harness.Path("tests/vm/boot"), dir, self)
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	commands, err := cmd.StdinPipe()
	require.NoError(t, err)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	q := qemu{t, commands, bufio.NewScanner(output), dir}
	t.Cleanup(func() {
		_ = cmd.Wait() // The end of the test has killed it.
		if t.Failed() {
			console := q.console()
			t.Logf("the end of the console:\n%s", console[max(0, len(console)-4096):])
		}
	})
	return q
}

func (q qemu) console() string {
	text, _ := os.ReadFile(filepath.Join(q.dir, "console.log")) // There is none if QEMU has not started.
	return string(text)
}

func (q qemu) send(command string) {
	_, err := fmt.Fprintln(q.commands, command)
	require.NoError(q.t, err)
}

// await logs the guest's output up to a line that starts with prefix, and returns that output and the rest of the line.
func (q qemu) await(prefix string) (output, rest string) {
	q.t.Helper()
	for q.output.Scan() {
		if rest, found := strings.CutPrefix(q.output.Text(), prefix); found {
			return output, rest
		}
		output += q.output.Text() + "\n"
		q.t.Log("|", q.output.Text())
	}
	require.FailNow(q.t, "QEMU has ended", "while waiting for %q: %v", prefix, q.output.Err())
	return "", ""
}

func (q qemu) runTest(boot string) {
	q.t.Helper()
	q.await("@booted")
	q.send(bootVariable + "=" + boot + " ./vm.test -test.v")
	output, status := q.await("@exit ")
	if status != "0" {
		q.send("journalctl --boot --lines=100 --exclude-identifier=containerd --exclude-identifier=kernel")
		q.await("@exit ")
		require.FailNow(q.t, "the test failed in the guest", "in its %s boot", boot)
	}
	require.Contains(q.t, output, "--- PASS: "+q.t.Name(), "the test did not run in the guest")
}
