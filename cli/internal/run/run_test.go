package run

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/proc"
)

// The test binary is also the launcher and the keeper. They are real processes, with a fake mpsd and no mounts.
const launcherCommand = "run-launcher"

func TestMain(m *testing.M) {
	fault := os.Getenv("FAULT")
	switch {
	case len(os.Args) > 2 && os.Args[1] == KeeperCommand:
		_ = keep(os.Args[2], func([]*cdi.Mount) error { return failIf(fault == "mount", "can't mount") })
		os.Exit(0)
	case len(os.Args) > 2 && os.Args[1] == launcherCommand:
		user := User{Credential: syscall.Credential{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid()), NoSetGroups: true}}
		status, err := launcher{Options: Options{User: user, Command: os.Args[2:]}, mpsd: fakeDaemon(fault)}.run(context.Background())
		if err != nil {
			fmt.Println(err)
		}
		os.Exit(status)
	}
	os.Exit(m.Run())
}

func failIf(fails bool, message string) error {
	if fails {
		return errors.New(message)
	}
	return nil
}

// fakeDaemon names the call that goes wrong. It prints what it is asked.
type fakeDaemon string

func (d fakeDaemon) BookWithRetry(context.Context, api.BookRequest) (*edits.Grant, error) {
	grant := &edits.Grant{GPUs: []string{"GPU-a"}, Edits: cdi.ContainerEdits{Env: []string{"LIMIT=granted"}}}
	return grant, failIf(d == "book", "no room")
}

func (d fakeDaemon) AdmitWithRetry(ctx context.Context, req api.AdmitRequest) error {
	fmt.Println("admit", req.Container.PID, req.Container.GPUs)
	if d == "hang" {
		<-ctx.Done()
		return ctx.Err()
	}
	return failIf(d == "admit", "no server")
}

func (fakeDaemon) Release(context.Context, api.ReleaseRequest) error {
	fmt.Println("released")
	return nil
}

// running is a launcher in a process group of its own.
type running struct {
	*exec.Cmd
	t      *testing.T
	input  io.WriteCloser
	output *bufio.Reader
}

func start(t *testing.T, fault string, command ...string) running {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	cmd := exec.CommandContext(ctx, os.Args[0], append([]string{launcherCommand}, command...)...)
	cmd.Env, cmd.SysProcAttr = append(os.Environ(), "FAULT="+fault, "LIMIT=own"), &syscall.SysProcAttr{Setpgid: true}
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(cancel)
	return running{cmd, t, input, bufio.NewReader(output)}
}

// readProcess finds the process whose pid is the second word of the next line.
func (r running) readProcess() proc.ID {
	line, err := r.output.ReadString('\n')
	require.NoError(r.t, err)
	pid, err := strconv.Atoi(strings.Fields(line)[1])
	require.NoError(r.t, err, line)
	process, err := proc.Find(pid)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = process.Signal(syscall.SIGKILL) })
	return process.ID
}

// startScript returns once the script's shell runs, with the keeper and that shell.
func startScript(t *testing.T, script string) (r running, keeper, command proc.ID) {
	r = start(t, "", "sh", "-c", "echo command $$; "+script)
	return r, r.readProcess(), r.readProcess()
}

// end returns how the launcher ended, and the rest of what was printed.
func (r running) end() (syscall.WaitStatus, string) {
	rest, err := io.ReadAll(r.output)
	require.NoError(r.t, err)
	_ = r.Wait() // The status says it.
	return r.ProcessState.Sys().(syscall.WaitStatus), string(rest)
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, time.Minute, 5*time.Millisecond)
}

func TestExitStatuses(t *testing.T) {
	noInterpreter := filepath.Join(t.TempDir(), "script")
	require.NoError(t, os.WriteFile(noInterpreter, []byte("#!/no/such/shell\n"), 0o755))
	for _, tc := range []struct {
		name, fault string
		command     []string
		status      int
		output      string
	}{
		{"the command's own", "", []string{"sh", "-c", "exit 7"}, 7, `^admit \d+ \[GPU-a\]\n$`},
		{"the grant's variables win", "", []string{"printenv", "LIMIT"}, 0, `\ngranted\n$`},
		{"a refusal", "book", []string{"echo", "ran"}, StatusFailed, `^released\nno room\n$`},
		{"no admission", "admit", []string{"echo", "ran"}, StatusFailed, `\]\nreleased\nno server\n$`},
		{"no mounts", "mount", []string{"echo", "ran"}, StatusFailed, `\]\ncan't mount\n$`},
		{"not a program, so nothing is booked", "", []string{"/etc/passwd"}, StatusCannotRun, `^can't run "/etc/passwd": permission denied`},
		{"not on PATH", "", []string{"no-such-program"}, StatusNotFound, `^"no-such-program" is not on PATH`},
		{"no interpreter", "", []string{noInterpreter}, StatusNotFound, `\]\ncan't run .*: no such file`},
	} {
		t.Run(tc.name, func(t *testing.T) {
			status, output := start(t, tc.fault, tc.command...).end()
			require.Equal(t, tc.status, status.ExitStatus())
			require.Regexp(t, tc.output, output)
		})
	}
}

func TestASignalToTheLauncherEndsTheCommandAndThenTheLauncher(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGKILL} {
		t.Run(sig.String(), func(t *testing.T) {
			r, keeper, command := startScript(t, "exec cat")
			require.NoError(t, r.Process.Signal(sig))
			status, _ := r.end()
			require.Equal(t, sig, status.Signal())
			eventually(t, func() bool { return !command.Alive() && !keeper.Alive() })
		})
	}
}

func TestTheCommandNeverOutlivesItsKeeper(t *testing.T) {
	r, keeper, command := startScript(t, "exec cat")
	require.NoError(t, keeper.Signal(syscall.SIGKILL))
	status, _ := r.end()
	require.Equal(t, syscall.SIGKILL, status.Signal())
	eventually(t, func() bool { return !command.Alive() })
}

func TestTheKeeperStaysForOrphansUntilMpsdEndsThem(t *testing.T) {
	r, keeper, _ := startScript(t, "sleep 1000 >/dev/null & echo orphan $!; read line; exit 3")
	orphan := r.readProcess()
	require.NoError(t, r.input.Close())
	status, _ := r.end() // This also shows that the keeper has closed the caller's pipe.
	require.Equal(t, 3, status.ExitStatus())
	require.True(t, keeper.Alive() && orphan.Alive())

	require.NoError(t, keeper.Signal(syscall.SIGTERM))
	eventually(t, func() bool { return !orphan.Alive() && !keeper.Alive() })
}

func TestTheLauncherStopsAndContinuesWithTheCommand(t *testing.T) {
	r, _, command := startScript(t, "read line; exit 5")
	require.NoError(t, command.Signal(syscall.SIGSTOP))
	eventually(t, func() bool { return isStopped(r.Process.Pid) })
	require.NoError(t, command.Signal(syscall.SIGCONT))
	require.NoError(t, r.input.Close())
	status, _ := r.end()
	require.Equal(t, 5, status.ExitStatus())
}

func TestASignalWhileItWaitsReleasesTheShare(t *testing.T) {
	r := start(t, "hang", "echo", "ran")
	keeper := r.readProcess()
	require.NoError(t, r.Process.Signal(syscall.SIGTERM))
	status, output := r.end()
	require.Equal(t, syscall.SIGTERM, status.Signal())
	require.Equal(t, "released\n", output)
	require.False(t, keeper.Alive())
}
