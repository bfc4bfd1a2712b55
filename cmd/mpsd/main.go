// Command mpsd is mpshare's daemon, one for each node.
package main

import (
	"context"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/mpsd"
)

func main() {
	var options mpsd.Options
	cmd := &cobra.Command{Use: "mpsd", Short: "Own a node's GPUs, its ledger of shares and its MPS daemons"}
	flags := cmd.Flags()
	flags.StringVar(&options.ConfigFile, "config", config.DefaultPath, "the config `file`")
	flags.StringVar(&options.StateDir, "state-dir", api.DefaultStateDir, "the `folder` for the socket, the ledger and MPS's pipes")
	flags.StringVar(&options.HookDir, "hook-dir", "", "the `folder` on the host that has mpshare-hook (default: mpsd's own)")
	flags.StringVar(&options.CDIDir, "cdi-dir", "/run/cdi", "the `folder` for CDI specs, which the runtime must read")
	flags.StringVar(&options.MetricsAddress, "metrics-address", "127.0.0.1:9402",
		"the `address` for /metrics, /healthz and /readyz; empty for none")
	service.Main(service.Command(cmd, func(ctx context.Context, log *logrus.Logger) error {
		return mpsd.Run(ctx, options, log)
	}))
}
