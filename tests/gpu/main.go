// Command gpu-kit checks and measures mpshare on a real NVIDIA GPU, with the programs in
// its own folder and nothing else. It starts an mpsd of its own, and leaves the machine as
// it found it. What it could not try is reported as such, never as passed.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"
)

// The exit statuses.
const (
	exitPassed     = 0
	exitFailed     = 1
	exitCannotRun  = 2
	exitIncomplete = 3
)

type options struct {
	out, driverRoot, mpsDir, gpus, python string
	leaveMode, disruptive                 bool
	timeout                               time.Duration
	only                                  []string
	rounds                                int
	duration                              time.Duration
}

func main() {
	commands := map[string]func(context.Context, *machine){"check": runChecks, "bench": runBench}
	if len(os.Args) < 2 || commands[os.Args[1]] == nil {
		fmt.Fprintln(os.Stderr, "usage: gpu-kit check|bench [flags]; -help after either lists its flags")
		os.Exit(exitCannotRun)
	}
	status, err := run(os.Args[1], commands[os.Args[1]])
	if err != nil {
		fmt.Fprintln(os.Stderr, "gpu-kit:", err)
	}
	os.Exit(status)
}

func run(name string, command func(context.Context, *machine)) (int, error) {
	opts, err := parseFlags(name, os.Args[2:])
	if err != nil {
		return exitCannotRun, err
	}
	// Signals stay caught to the end, so that a second one doesn't cut the clean-up short.
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	// A closed output must not end the kit before its clean-up.
	// Nor is it a reason to stop: a child that exits early raises the same signal.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	ctx, cancel := context.WithTimeoutCause(ctx, opts.timeout, errors.New("-timeout has passed"))
	defer cancel()

	report, err := newReport(opts.out, name)
	if err != nil {
		return exitCannotRun, err
	}
	m := &machine{options: opts, report: report}
	if err := m.open(ctx); err != nil {
		report.Problem = err.Error()
		return exitCannotRun, errors.Join(err, m.removeFiles(), report.save())
	}
	func() {
		defer m.close() // Even a panic gives the GPU back.
		command(ctx, m)
	}()
	return report.finish()
}

func parseFlags(name string, args []string) (options, error) {
	var o options
	flags := flag.NewFlagSet("gpu-kit "+name, flag.ExitOnError)
	flags.StringVar(&o.out, "out", "gpu-report", "the `folder` for the report and the logs")
	flags.StringVar(&o.driverRoot, "driver-root", "auto", "the `folder` under which the driver is installed")
	flags.StringVar(&o.mpsDir, "mps-dir", "", "a `folder` with MPS's two programs, for a driver that came without them")
	flags.StringVar(&o.gpus, "gpus", "", "the `UUIDs` to take, with commas between; the first is tested (default: all)")
	flags.BoolVar(&o.leaveMode, "leave-compute-mode", false, "change no setting of any GPU")
	flags.StringVar(&o.python, "python", "python3", "the `program` that has PyTorch")
	if name == "bench" {
		flags.DurationVar(&o.timeout, "timeout", 15*time.Minute, "when to stop and clean up")
		flags.Func("only", "run only these `parts`, with commas between: "+strings.Join(benchParts, ", "), func(list string) (err error) {
			o.only, err = partNames(list)
			return err
		})
		flags.IntVar(&o.rounds, "rounds", 3, "how many times to take each figure")
		flags.DurationVar(&o.duration, "duration", time.Second, "how long to take a figure for")
	} else {
		flags.DurationVar(&o.timeout, "timeout", 8*time.Minute, "when to stop and clean up")
		flags.BoolVar(&o.disruptive, "disruptive", false, "also cause faults and kill unguarded busy clients; the GPU may then need a reset")
		flags.Func("only", "run only the checks and facts with these `names`, with commas between", func(list string) (err error) {
			o.only, err = probeNames(list)
			return err
		})
	}
	_ = flags.Parse(args) // It exits on an error.
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q; see -help", flags.Arg(0))
	case name == "bench" && (o.rounds < 1 || o.duration < time.Millisecond || o.duration > maxDuration):
		return o, fmt.Errorf("-rounds must be 1 or more, and -duration from 1ms to %s", maxDuration)
	case os.Geteuid() != 0:
		return o, errors.New("mpsd needs root; use sudo")
	}
	return o, nil
}
