//go:build node

package contract

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/simulator/sandbox"
)

// subject is one MPS under test, and an empty pipe directory.
type subject struct {
	sandbox.MPS
	branch int
}

type result = sandbox.Result

const (
	tenant = 1000

	noDevice         = "100"
	operatingSystem  = "304"
	connectionFailed = "805"
)

var noDaemon = result{Stderr: "Cannot find MPS control daemon process\n", Status: 1}

// forEach runs body on each driver, NVIDIA's and the simulator's.
func forEach(t *testing.T, body func(s subject)) {
	for _, version := range []string{"535.261.03", "550.163.01", "555.58.02"} {
		for _, maker := range []string{"nvidia", "simulator"} {
			t.Run(maker+"-"+version[:3], func(t *testing.T) {
				sandbox.Run(t, func(b sandbox.Box) { body(install(b, version, maker == "nvidia")) })
			})
		}
	}
}

func install(b sandbox.Box, version string, nvidia bool) subject {
	t4 := b.Read(sandbox.Repo("tests/nodes/t4.yaml"))
	nodeFile := b.Write("/run/node.yaml", regexp.MustCompile(`driver: .*`).ReplaceAllString(t4, fmt.Sprintf("driver: %q", version)))
	args := []string{"gpusim", "install", "--gpus", nodeFile}
	if nvidia {
		dir := sandbox.Repo(".tools/nvidia", version[:3])
		require.DirExists(b, dir, `run "make tools-nvidia"`)
		args = append(args, "--real-mps", dir)
	}
	b.Must(args...)
	b.Must("gpusim", "fault", "no-device")
	branch, _ := strconv.Atoi(version[:3])
	// The variable keeps NVIDIA's programs off any GPU that the machine has.
	return subject{b.MPS("/run/pipe").With("CUDA_VISIBLE_DEVICES="), branch}
}

// since returns now from that driver on, and before for older ones.
func since[T any](s subject, branch int, now, before T) T {
	if s.branch >= branch {
		return now
	}
	return before
}

func (s subject) background(flags ...string) {
	s.Helper()
	require.Equal(s, result{}, s.Flags(append([]string{"-d"}, flags...)...))
	s.Until("the daemon answers", s.Answers)
}

// withSleepingServer puts a script that never connects in the server's place.
func (s subject) withSleepingServer() subject {
	dir := s.Mkdir("/usr/stand-in", 0o755)
	s.Write(dir+"/nvidia-cuda-mps-server", "#!/bin/sh\nexec sleep 600\n")
	s.MPS = s.With("PATH=" + dir + ":" + sandbox.SystemPath)
	return s
}

// cuInit starts a CUDA program, under a wrapper if there is one. It prints cuInit's result.
func (s subject) cuInit(uid int, wrapper ...string) *sandbox.Process {
	s.Helper()
	const program = "/usr/bin/cuinit"
	if _, err := os.Stat(program); err != nil {
		s.Must("gcc", "-o", program, "testdata/cuinit.c", "-lcuda")
	}
	return s.Start(s.As(uid).Command(append(wrapper, program)...))
}

func (s subject) requireCuInit(want string, uid int, wrapper ...string) {
	s.Helper()
	require.Equal(s, result{Stdout: want}, s.cuInit(uid, wrapper...).Result())
}

func (s subject) files() string {
	return strings.Join(strings.Fields(s.Must("ls", s.Pipe)), " ")
}

// liveFiles are those of a running daemon.
func (s subject) liveFiles() string {
	return "control control_lock control_privileged log" + since(s, 550, " nvidia-cuda-mps-control.pid", "")
}

func (s subject) log(name string) string { return s.Read(s.LogDir() + "/" + name + ".log") }

// awaitLog waits until a log has the text that many times, and no more.
func (s subject) awaitLog(name, text string, times int) {
	s.Helper()
	s.Until(name+".log has "+text, func() bool { return strings.Count(s.log(name), text) >= times })
	require.Equal(s, times, strings.Count(s.log(name), text), s.log(name))
}

type exchange struct{ command, reply string }

func requireReplies(m sandbox.MPS, exchanges []exchange) {
	m.Helper()
	for _, e := range exchanges {
		require.Equal(m, e.reply, m.Ask(e.command), "the reply to %q for uid %d", e.command, m.UID)
	}
}

func (s subject) statusReply(reply string) string {
	return since(s, 550, reply, "Unknown command \"get_server_status\"\n")
}

// denied is the reply to a uid that acts on another's server.
func (s subject) denied(action string) string {
	return "Insufficient privileges for UID 1000" + since(s, 550, ". Only the root user may "+action+".", "") + "\n"
}

// settingReply is the reply to a change of a default through the public socket.
func (s subject) settingReply(uid int, on535 string) string {
	const refusal = "Insufficient privileges for UID %d. " +
		"Control deamon settings can only be modified by the user started it or by the root user.\n"
	return since(s, 550, fmt.Sprintf(refusal, uid), on535)
}
