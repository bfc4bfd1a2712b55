package cli

import (
	"context"
	"errors"
	"os/signal"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/daemonset"
)

// newDaemonSetCommand is hidden: only the Helm chart runs it.
func newDaemonSetCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{Use: "daemonset", Short: "What the Helm chart's pods run", Hidden: true}
	cmd.AddCommand(newLaunchCommand(), newAgentCommand(g), newUninstallCommand(), newConnectedCommand(g))
	return cmd
}

func newLaunchCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "launch HOST-DIR [-- MPSD-FLAG...]",
		Short: "Install mpsd and its hooks on the host, and become mpsd there",
		Args:  cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			return daemonset.Launch(args[0], config.DefaultPath, args[1:])
		},
	}
}

func newAgentCommand(g *globals) *cobra.Command {
	var options daemonset.AgentOptions
	var logFormat, logLevel string
	cmd := &cobra.Command{
		Use:   "agent DAEMONSET POD NODE HOST-DIR",
		Short: "Drain this node while the GPU Operator or an uninstall needs that",
		Args:  cobra.ExactArgs(4),
	}
	cmd.Flags().DurationVar(&options.ForceAfter, "force-after", 0, "end the containers that have held up a driver upgrade for this long")
	cmd.Flags().StringVar(&logFormat, "log-format", "text", "text or json")
	cmd.Flags().StringVar(&logLevel, "log-level", "info", "debug, info, warning or error")
	cmd.RunE = untilSignal(func(ctx context.Context, args []string) error {
		options.Release, options.Pod, options.Node, options.HostDir = daemonset.Release(args[0]), args[1], args[2], args[3]
		options.Socket = g.socket
		log := logrus.New()
		if err := log.Level.UnmarshalText([]byte(logLevel)); err != nil {
			return err
		}
		if logFormat == "json" {
			log.SetFormatter(&logrus.JSONFormatter{})
		}
		return daemonset.RunAgent(ctx, options, log)
	})
	return cmd
}

func newUninstallCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "uninstall DAEMONSET", Short: "Drain every node of a DaemonSet, or say who is in the way", Args: cobra.ExactArgs(1)}
	timeout := cmd.Flags().Duration("timeout", 4*time.Minute, "how long to wait for shares to end")
	claims := cmd.Flags().Bool("claims", false, "also wait for the cluster's pods that have a claim")
	cmd.RunE = untilSignal(func(ctx context.Context, args []string) error {
		return daemonset.Uninstall(ctx, daemonset.Release(args[0]), *timeout, *claims, cmd.OutOrStdout())
	})
	return cmd
}

func newConnectedCommand(g *globals) *cobra.Command {
	return &cobra.Command{
		Use:   "connected",
		Short: "Fail unless the NRI plugin is connected",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := g.status(cmd.Context())
			if err != nil {
				return err
			}
			if !status.Plugin.Connected {
				return errors.New("the plugin is not connected to containerd; if this lasts, turn NRI on in containerd's config, or set the chart's nriSocket")
			}
			return status.Plugin.Runtime.Check()
		},
	}
}

func untilSignal(run func(ctx context.Context, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()
		return run(ctx, args)
	}
}
