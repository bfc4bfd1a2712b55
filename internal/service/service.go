// Package service runs a long-running program: its command line, its log, its signals and its reports to systemd.
package service

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"mpshare.dev/mpshare/internal/version"
)

// Command gives cmd the logging flags, and has it call run until a signal asks it to stop.
// If run fails, the error is logged and the program exits with status 1.
func Command(cmd *cobra.Command, run func(context.Context, *logrus.Logger) error) *cobra.Command {
	log := logrus.New()
	// The text form quotes every value that needs it, on a terminal too.
	log.SetFormatter(&logrus.TextFormatter{DisableColors: true})
	cmd.Flags().Func("log-format", "the log's `format`: text (the default) or json", func(format string) error {
		switch format {
		case "json":
			log.SetFormatter(&logrus.JSONFormatter{})
		case "text":
		default:
			return fmt.Errorf("use text or json, not %q", format)
		}
		return nil
	})
	cmd.Flags().TextVar(&log.Level, "log-level", logrus.InfoLevel, "the least `level` to log: debug, info, warning or error")
	if cmd.Args == nil {
		cmd.Args = cobra.NoArgs
	}
	cmd.Run = func(cmd *cobra.Command, _ []string) {
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
		err := run(ctx, log)
		stop()
		if err != nil {
			log.Fatal(err)
		}
	}
	return cmd
}

// Main runs a program's command line. A mistake in it ends the program with status 2.
func Main(root *cobra.Command) {
	root.SilenceUsage, root.CompletionOptions.DisableDefaultCmd = true, true
	// cobra's own flag prints the bare version only through a template, and linking text/template adds 4 MB to mpsd.
	root.PersistentFlags().BoolFunc("version", "print the version", func(string) error {
		fmt.Println(version.Version)
		os.Exit(0)
		return nil
	})
	root.SetArgs(normalizeDashes(os.Args[1:]))
	if root.Execute() != nil {
		os.Exit(2)
	}
}

// normalizeDashes lets any flag be written with one dash or two, as Go's flag package does: units and charts have -config.
func normalizeDashes(args []string) []string {
	spelt := make([]string, 0, len(args))
	for i, arg := range args {
		if arg == "--" {
			return append(spelt, args[i:]...)
		}
		name, _, _ := strings.Cut(arg, "=")
		switch {
		case len(name) > 2 && name[0] == '-' && name[1] >= 'a' && name[1] <= 'z':
			arg = "-" + arg
		case len(name) == 3 && strings.HasPrefix(name, "--"):
			arg = arg[1:]
		}
		spelt = append(spelt, arg)
	}
	return spelt
}
