package mps

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"time"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/edits"
	"mpshare.dev/mpshare/internal/problem"
)

const (
	// maxLog is the size at which a log is cut: it is in memory, and tenants can write to it.
	maxLog = 1 << 20
	// maxRead is how much of a log's end is ever read, and what is kept of it when it is cut.
	maxRead = 128 << 10
	maxLine = 300
)

var (
	linePrefix   = regexp.MustCompile(`^\[[^\]]*\] `)
	failureLine  = regexp.MustCompile(`(?m)^\[[^\]]* (?:Other|Server) +\d+\] (.*(?i:fail|error|unable|cannot|not supported|incompatible).*)$`)
	serverExited = regexp.MustCompile(`Server \d+ (exited with status \d+)`)
)

func logSize(path string) int64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return info.Size()
}

// readLog returns what was written after the log had this size.
func readLog(path string, mark int64) string {
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer func() { _ = file.Close() }()
	size := logSize(path)
	if mark > size { // It has been cut since.
		mark = 0
	}
	data, _ := io.ReadAll(io.NewSectionReader(file, max(mark, size-maxRead), maxRead))
	return string(data)
}

// capLog cuts a long log in place, as the daemon has it open, and keeps its end beside it.
func capLog(path string) {
	if logSize(path) > maxLog {
		end := readLog(path, 0)
		_ = os.Truncate(path, 0) // It is tried again at the next poll.
		_ = os.WriteFile(path+".1", []byte(end), 0o600)
	}
}

func lastLine(log string) string {
	log = strings.TrimSpace(log)
	return shorten(linePrefix.ReplaceAllString(log[strings.LastIndexByte(log, '\n')+1:], ""))
}

func shorten(line string) string { return line[:min(len(line), maxLine)] }

// loggedCause returns the first failure that a server logged, or nothing.
func loggedCause(log string) string {
	if match := failureLine.FindStringSubmatch(log); match != nil {
		return shorten(match[1])
	}
	return ""
}

// diagnose says why a server didn't start, given the log since it was asked for.
func (p *Pool) diagnose(ctx context.Context, ctl control, log string) error {
	if cause := loggedCause(log); cause != "" {
		return problem.MPSServerFails.New("the MPS server failed to start, saying %q", cause).WithRemedy("see %s", p.LogPath())
	}
	exit := "no server appeared"
	if match := serverExited.FindStringSubmatch(log); match != nil {
		exit = "it " + match[1]
	}
	found := problem.From(p.silentCause(ctx, ctl), problem.MPSServerSilent)
	return problem.MPSServerSilent.New("the MPS server failed to start and logged no cause (%s): %s", exit, found.Cause).
		WithRemedy("%s", found.Remedy)
}

// silentCause looks for what stops a server before it can log.
func (p *Pool) silentCause(ctx context.Context, ctl control) error {
	server, err := p.host.Install.Program(driver.ServerProgram)
	if err != nil {
		return err
	}
	if err := cmp.Or(p.host.Install.CheckCUDA(), searchableByAll(p.pipeDir())); err != nil {
		return err
	}
	// The daemon drops a server's standard error, where the dynamic linker speaks. With no daemon to reach, it exits.
	ctx, cancel := context.WithTimeout(ctx, exchangeTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, server)
	cmd.Env, cmd.WaitDelay = append([]string{edits.EnvPipeDirectory + "=" + p.libraryDir()}, ctl.env...), time.Second
	output, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		return fmt.Errorf("it can't be run: %w", err)
	}
	if said := lastLine(string(output)); said != "" {
		return fmt.Errorf("run by itself, %s says %q", server, said)
	}
	return problem.MPSServerSilent.New("%s, its libraries and its folders look right", server).
		WithRemedy("%s, and that it is this driver's version", problem.MPSServerSilent.Remedy)
}
