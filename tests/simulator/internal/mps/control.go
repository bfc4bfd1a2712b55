// Package mps is the two MPS programs. The control daemon decides who reaches
// which server; package kernel keeps the contexts and applies the limits.
// Replies and log lines are NVIDIA's to the letter, misspellings included.
package mps

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

const (
	controlSocket    = "control"
	privilegedSocket = "control_privileged"
	logFIFO          = "log"
	pidFile          = "nvidia-cuda-mps-control.pid"
	serverProgram    = "nvidia-cuda-mps-server"
)

// Go can't fork, so the program runs itself again, and this variable says what for.
const (
	stageVariable = "GPUSIM_STAGE"
	stageDaemon   = "daemon"
	stageServer   = "server"
)

const usage = `CUDA MPS Control for Linux/Unix.
Copyright (C) 2003 - 2024 NVIDIA Corporation.

  This program allows multiple CUDA processes to share a single GPU context. ` +
	`For information on how to use the CUDA MPS, see the nvidia-cuda-mps-control manual page.

`

func pipePath(name string) string {
	return filepath.Join(cmp.Or(os.Getenv("CUDA_MPS_PIPE_DIRECTORY"), "/tmp/nvidia-mps"), name)
}

// Control runs nvidia-cuda-mps-control, and returns its exit status.
func Control(args []string) int {
	stage := os.Getenv(stageVariable)
	if stage == stageServer {
		return execServer()
	}
	if len(args) == 0 {
		return frontEnd()
	}
	if slices.Equal(args, []string{"--help"}) {
		fmt.Print(usage)
		return 0
	}
	version, err := wire.Ask("version")
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	driver := node.Driver(version.At(0))
	flags, known := parseFlags(driver, args)
	switch {
	case !driver.HasMultiUser() && (!known || len(args) > 1):
		return frontEnd()
	case !known:
		fmt.Print(usage)
		return 1
	case flags.multiUser && os.Getuid() != 0:
		fmt.Print(usage + "Only root user may enable -multiuser-server!\n")
		return 1
	case flags.foreground || stage == stageDaemon:
		return runDaemon(driver, flags)
	case flags.background:
		return detach()
	}
	return frontEnd()
}

type flags struct{ background, foreground, multiUser bool }

func parseFlags(driver node.Driver, args []string) (f flags, known bool) {
	for _, arg := range args {
		switch {
		case arg == "-d":
			f.background = true
		case arg == "-f":
			f.foreground = true
		case arg == multiUserFlag(driver):
			f.multiUser = true
		default:
			return f, false
		}
	}
	return f, true
}

// multiUserFlag knows one spelling for each driver: the one that is known to work there.
func multiUserFlag(driver node.Driver) string {
	switch branch := driver.Branch(); {
	case branch >= 615:
		return "-m"
	case branch >= 580:
		return "-M"
	case driver.HasMultiUser():
		return "-multiuser-server"
	}
	return ""
}

// reexec returns a command that runs this program for another stage.
func reexec(stage string) *exec.Cmd {
	path, err := os.Executable()
	return &exec.Cmd{Path: path, Err: err, Args: os.Args, Env: append(os.Environ(), stageVariable+"="+stage)}
}

// detach starts a daemon, and returns once it listens or has failed.
// The daemon says so by closing its output, after a NUL if it listens.
func detach() int {
	cmd := reexec(stageDaemon)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	said, err := bufio.NewReader(out).ReadString(0)
	if err != nil {
		fmt.Print(said)
		return 1
	}
	fmt.Print(said[:len(said)-1])
	return 0
}

// frontEnd passes standard input's lines to the daemon.
func frontEnd() int {
	conn, err := wire.Dial("unixpacket", pipePath(privilegedSocket))
	if err != nil {
		conn, err = wire.Dial("unixpacket", pipePath(controlSocket))
	}
	if err == nil {
		_, err = conn.Call("ui")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "Cannot find MPS control daemon process")
		return 1
	}
	defer conn.Close()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		reply, err := conn.Call(lines.Text())
		if exit := (*wire.Error)(nil); errors.As(err, &exit) {
			return exit.Code
		}
		if err != nil {
			if !errors.Is(err, io.EOF) {
				fmt.Fprintln(os.Stderr, "Cannot send command to MPS control daemon process")
			}
			return 1
		}
		for _, line := range reply {
			fmt.Println(line)
		}
	}
	return 0
}
