// Command mpshare-nri is the containerd NRI plugin that gives annotated pods their shares.
package main

import (
	"context"
	"io"

	nri "github.com/containerd/nri/pkg/api"
	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/plugin"
)

func main() {
	var options plugin.Options
	cmd := &cobra.Command{Use: "mpshare-nri", Short: "Give annotated pods their GPU shares, as containerd's NRI plugin"}
	flags := cmd.Flags()
	flags.StringVar(&options.ConfigFile, "config", config.DefaultPath, "mpsd's config `file`, for skipContainers")
	flags.StringVar(&options.Socket, "socket", api.DefaultSocket, "mpsd's `socket`")
	flags.StringVar(&options.NRISocket, "nri-socket", nri.DefaultSocketPath, "the runtime's NRI `socket`")
	logrus.SetOutput(io.Discard) // NRI's stub logs each step of each attempt to connect there.
	service.Main(service.Command(cmd, func(ctx context.Context, log *logrus.Logger) error {
		return plugin.Run(ctx, options, log)
	}))
}
