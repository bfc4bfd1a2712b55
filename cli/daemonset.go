package cli

import (
	"errors"

	"github.com/spf13/cobra"
)

// newDaemonSetCommand is hidden: only the Helm chart runs it. Older charts also start their agent,
// launcher and uninstall hook through it, so it hands those over to mpshare-dra.
func newDaemonSetCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:                "daemonset",
		Short:              "What the Helm chart's pods run",
		Hidden:             true,
		DisableFlagParsing: true,
		RunE: func(_ *cobra.Command, args []string) error {
			return execClusterProgram(append([]string{"daemonset"}, args...)...)
		},
	}
	cmd.AddCommand(&cobra.Command{
		Use:   "connected",
		Short: "Fail unless the NRI plugin is connected",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := g.status(cmd.Context())
			if err != nil {
				return err
			}
			if !status.Plugin.Connected {
				return errors.New("the plugin is not connected to containerd; " +
					"if this lasts, turn NRI on in containerd's config, or set the chart's nriSocket")
			}
			return status.Plugin.Runtime.Check()
		},
	})
	return cmd
}
