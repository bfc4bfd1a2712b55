//go:build node

package e2e

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/proc"
	"mpshare.dev/mpshare/tests/harness"
)

// installHostClient puts gpu-client where every user of the node can run it.
func installHostClient(n *harness.Node) {
	n.Must("install", "-m", "755", harness.Path("bin/simulator/gpu-client"), "/usr/local/bin/gpu-client")
}

// inShare is the arguments of mpshare that run a command in 4Gi.
func inShare(command ...string) []string {
	return append([]string{"run", "--memory", "4Gi", "--"}, command...)
}

// hostJob is a program that runs in the background on the node.
type hostJob struct {
	*exec.Cmd
	// keyboard is its terminal, if it has one.
	keyboard *os.File
	node     *harness.Node
	log      string
}

func newHostJob(t *testing.T, n *harness.Node, name string, args ...string) (*hostJob, *os.File) {
	log, err := os.Create(filepath.Join(t.TempDir(), "output"))
	require.NoError(t, err)
	return &hostJob{Cmd: exec.CommandContext(n.Context(), name, args...), node: n, log: log.Name()}, log
}

// startHostJob starts a program in a process group of its own, with its output going through a pipe.
func startHostJob(t *testing.T, n *harness.Node, name string, args ...string) *hostJob {
	job, log := newHostJob(t, n, name, args...)
	piped := struct{ io.Writer }{log}
	job.Stdout, job.Stderr, job.SysProcAttr = piped, piped, &syscall.SysProcAttr{Setpgid: true}
	require.NoError(t, job.Start())
	return job
}

// startOnTerminal starts a program on a terminal of its own.
func startOnTerminal(t *testing.T, n *harness.Node, name string, args ...string) *hostJob {
	job, log := newHostJob(t, n, name, args...)
	job.Env = append(os.Environ(), "TERM=xterm-256color", "LANG=C.UTF-8")
	var err error
	job.keyboard, err = pty.StartWithSize(job.Cmd, &pty.Winsize{Cols: 80, Rows: 24})
	require.NoError(t, err)
	go func() { _, _ = io.Copy(log, job.keyboard) }() // It ends with an error, when the program does.
	return job
}

func (j *hostJob) press(t *testing.T, keys string) {
	_, err := j.keyboard.WriteString(keys)
	require.NoError(t, err)
}

func (j *hostJob) printed() string {
	output, _ := os.ReadFile(j.log)
	return string(output)
}

func (j *hostJob) await(text string) {
	j.node.Eventually(func(c *assert.CollectT) { assert.Contains(c, j.printed(), text) })
}

func (j *hostJob) end() syscall.WaitStatus {
	_ = j.Wait() // The status says it.
	return j.ProcessState.Sys().(syscall.WaitStatus)
}

func TestRunGivesAHostProcessItsShare(t *testing.T) {
	t.Parallel()
	for name, gpus := range map[string]string{"with the server's shm": "t4", "with its own shm": "l4x4", "on MIG": "h100-mig"} {
		t.Run(name, func(t *testing.T) {
			onNode(t, harness.Options{GPUs: gpus}, func(t *testing.T, n *harness.Node) {
				installHostClient(n)
				before := n.Must("cat", "/proc/self/mountinfo")
				last := n.Status().GPUs[len(n.Status().GPUs)-1].UUID
				run := []string{"CUDA_VISIBLE_DEVICES=0", "mpshare", "run", "--memory=4Gi", "--uuid", last, "--user=1000", "gpu-client", "--alloc"}

				require.Regexp(t, "device="+last+" .* mps=true", n.Must("env", append(run, "3Gi")...))
				over := n.Exec("env", append(run, "5Gi")...)
				require.Equal(t, 1, over.Code, over)
				require.Contains(t, over.Stderr, "OUT_OF_MEMORY")
				n.AwaitHolders()
				require.Equal(t, before, n.Must("cat", "/proc/self/mountinfo"), "the host's mounts")
			})
		})
	}
}

func TestRunBehavesAsItsCommandWould(t *testing.T) {
	onNode(t, harness.Options{}, func(_ *testing.T, n *harness.Node) {
		installHostClient(n)
		for _, tc := range []struct {
			name, script, output string
			status               int
		}{
			{"the exit status", `mpshare run --memory 4Gi sh -c 'exit 7'`, "", 7},
			{"standard input", `echo in | mpshare run --memory 4Gi cat`, "in\n", 0},
			{"other descriptors", `mpshare run --memory 4Gi sh -c 'echo 3 >&3; echo 4 >&4' 3>&1 4>&1`, "3\n4\n", 0},
			{"no descriptor of its own", `[ "$(mpshare run --memory 4Gi ls /proc/self/fd)" = "$(ls /proc/self/fd)" ]`, "", 0},
			{"odd arguments", `mpshare run --memory 4Gi printf '%s|' '' 'a b' --memory "$(printf '\377')"`, "|a b|--memory|\xff|", 0},
			{"variables ask", `MPSHARE_MEMORY=2Gi mpshare run printenv MPSHARE_GRANTED_MEMORY`, "2048\n", 0},
			{"a flag wins", `MPSHARE_FRACTION=1 mpshare run --memory 1Gi printenv MPSHARE_GRANTED_MEMORY`, "1024\n", 0},
			{"the share is free at once", `mpshare run --fraction 1 true && mpshare run --fraction 1 echo again`, "again\n", 0},
			{"nohup holds", `trap '' HUP; mpshare run --memory 4Gi sh -c 'kill -HUP $$; echo alive'`, "alive\n", 0},
			{"PATH is searched as the user", `mkdir -m 700 /run/own; cp /bin/false /run/own/echo
				PATH=/run/own:$PATH mpshare run --memory 4Gi --user 1000 echo found`, "found\n", 0},
			{"no request", `mpshare run true`, "--memory or --fraction", 125},
			{"no command", `mpshare run --memory 4Gi`, "needs a command", 125},
			{"an unknown flag", `mpshare run --memroy 4Gi true`, "--memroy", 125},
			{"a bare number", `mpshare run --memory 4096 true`, "write 4096Mi", 125},
			{"too much", `mpshare run --memory 400Gi true`, "mpshare: no-such-gpu: ", 125},
			{"an unknown user", `mpshare run --memory 4Gi --user no-one true`, `no user "no-one"`, 125},
			{"mpsd is down", `mpshare --socket /run/absent.sock run --memory 4Gi true`, "mpshare: not-ready: ", 125},
			{"not a program", `mpshare run --memory 4Gi /etc/passwd`, "permission denied", 126},
			{"not found", `mpshare run --memory 4Gi no-such-program`, "not on PATH", 127},
		} {
			n.Subtest(tc.name, func(t *testing.T, n *harness.Node) {
				result := n.Exec("sh", "-c", tc.script)
				require.Equal(t, tc.status, result.Code, result)
				if tc.status < 125 {
					require.Equal(t, tc.output, result.Output())
				} else {
					require.Contains(t, result.Stderr, tc.output)
				}
				n.AwaitHolders()
			})
		}

		n.Subtest("it runs as the caller of sudo", func(t *testing.T, n *harness.Node) {
			n.Must("sh", "-c", `echo ada:x:4321:4321::/home/ada:/bin/dash >>/etc/passwd; printf 'ada:x:4321:\nlab:x:5000:ada\n' >>/etc/group`)
			sudo := []string{"SUDO_UID=4321", "SUDO_GID=4321", "SUDO_USER=ada", "HOME=/root", "USER=root", "mpshare"}
			script := `id -u; id -G; echo $HOME $USER $LOGNAME $SHELL ${SUDO_UID-unset}; grep CapEff /proc/self/status`
			require.Equal(t, "4321\n4321 5000\n/home/ada ada ada /bin/dash unset\nCapEff:\t0000000000000000\n",
				n.Must("env", append(sudo, inShare("sh", "-c", script)...)...))
		})

		n.Subtest("a second uid is refused where MPS serves one", func(t *testing.T, n *harness.Node) {
			job := startHostJob(t, n, "mpshare", inShare("gpu-client", "--hold", "inf")...)
			job.await("mps=true")
			refused := n.Exec("mpshare", "run", "--memory", "1Gi", "--user", "1000", "true")
			require.Equal(t, 125, refused.Code)
			require.Contains(t, refused.Stderr, "mpshare: user-conflict: ")
			n.AwaitHolders("gpu-client")
			require.NoError(t, job.Process.Signal(syscall.SIGTERM))
			job.end()
		})

		for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP, syscall.SIGUSR1, syscall.SIGKILL} {
			n.Subtest("it passes on and dies of "+sig.String(), func(t *testing.T, n *harness.Node) {
				job := startHostJob(t, n, "mpshare", inShare("sh", "-c", "echo started; exec sleep 1000")...)
				job.await("started")
				require.NoError(t, job.Process.Signal(sig))
				require.Equal(t, sig, job.end().Signal())
				n.AwaitHolders()
			})
		}

		n.Subtest("Ctrl-C arrives once", func(t *testing.T, n *harness.Node) {
			script := `trap 'echo interrupted' INT; trap 'echo last; exit 3' USR1; echo started; while :; do sleep 0.05; done`
			job := startOnTerminal(t, n, "mpshare", inShare("sh", "-c", script)...)
			job.await("started")
			job.press(t, "\x03")
			job.await("interrupted")
			require.NoError(t, job.Process.Signal(syscall.SIGUSR1)) // It is passed on after a second SIGINT would be.
			job.await("last")
			require.Equal(t, 3, job.end().ExitStatus())
			require.Equal(t, 1, strings.Count(job.printed(), "interrupted"))
		})

		n.Subtest("Ctrl-Z and fg", func(t *testing.T, n *harness.Node) {
			shell := startOnTerminal(t, n, "env", "HISTFILE=", "bash", "--norc", "-i")
			shell.press(t, `mpshare run --memory 4Gi sh -c 'echo $((6*7)); read line; echo "read $line"; exit 5'`+"\n")
			shell.await("42\r\n")
			shell.press(t, "\x1a")
			shell.await("Stopped")
			shell.press(t, "fg; exit $?\nthis\n")
			shell.await("read this")
			require.Equal(t, 5, shell.end().ExitStatus())
		})

		n.Subtest("what the command leaves keeps the share", func(t *testing.T, n *harness.Node) {
			left := n.Must("mpshare", inShare("sh", "-c", "setsid gpu-client --alloc 2Gi --hold inf >/dev/null 2>&1 & echo $!")...)
			n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
				require.Len(c, status.Shares, 1)
				require.NotNil(c, status.Shares[0].Slices[0].UsedMiB)
				assert.GreaterOrEqual(c, int(*status.Shares[0].Slices[0].UsedMiB), 2048)
			})
			pid, err := strconv.Atoi(strings.TrimSpace(left))
			require.NoError(t, err)
			daemon, err := proc.Find(pid)
			require.NoError(t, err)
			require.NoError(t, daemon.Signal(syscall.SIGTERM))
			n.AwaitHolders()
		})

		n.Subtest("an overrun is told why it ended", func(t *testing.T, n *harness.Node) {
			neighbour := n.RunPod(harness.Pod{Annotations: harness.Ask("memory=10Gi")})
			neighbour.Run(harness.Container{})
			unlimited := inShare("env", "-u", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "gpu-client", "--alloc", "8Gi", "--hold", "inf")
			job := startHostJob(t, n, "mpshare", unlimited...)
			require.NotZero(t, job.end())
			require.Contains(t, job.printed(), `mpshare: overrun: ended process "gpu-client"`)
			neighbour.Remove()
		})

		n.Subtest("a forced drain ends it", func(t *testing.T, n *harness.Node) {
			script := `trap 'echo saving; exit 9' TERM; echo started; while :; do sleep 0.05; done`
			job := startHostJob(t, n, "mpshare", inShare("sh", "-c", script)...)
			job.await("started")
			n.Must("mpshare", "drain", "--force", "--timeout=1s")
			require.Equal(t, 9, job.end().ExitStatus())
			require.Regexp(t, "mpshare: drain: .*\nsaving", job.printed())
		})
	})
}

func TestRunCanBeInterruptedWhileItWaits(t *testing.T) {
	onNode(t, harness.Options{}, func(t *testing.T, n *harness.Node) {
		n.Fault("server-hangs") // Another uid needs a new server.
		job := startHostJob(t, n, "mpshare", "run", "--memory", "4Gi", "--user", "1000", "echo", "ran")
		n.AwaitStatus(func(c *assert.CollectT, status api.Status) {
			assert.True(c, len(status.Shares) == 1 && status.Shares[0].Taken)
		})
		require.NoError(t, job.Process.Signal(syscall.SIGINT))
		require.Equal(t, syscall.SIGINT, job.end().Signal())
		require.Empty(t, job.printed())
		n.AwaitHolders()
	})
}
