package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"mpshare.dev/mpshare/internal/nodefile"
)

func newGPUsCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "gpus",
		Short: "List this node's GPUs",
		Long:  "List this node's GPUs. With -o yaml or -o json, the output is a node file for `mpshare plan --node`.",
		Args:  cobra.NoArgs,
	}
	output := formatFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		status, err := g.status(cmd.Context())
		if err != nil {
			return err
		}
		if len(status.GPUs) == 0 {
			return errors.New(strings.TrimPrefix(status.Problem, "mpshare: "))
		}
		if *output != formatTable {
			return printData(cmd.OutOrStdout(), *output, nodefile.From(status.Node()))
		}
		rows := [][]string{{"GPU", "MODEL", "MEMORY", "SMS", "CAPABILITY", "UUID"}}
		for _, gpu := range status.GPUs {
			sms := "?"
			if gpu.SMs > 0 {
				sms = strconv.Itoa(gpu.SMs)
			}
			rows = append(rows, []string{strconv.Itoa(gpu.Index), gpu.Model, gpu.Memory.String(), sms, gpu.Capability, gpu.UUID})
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "Driver %s\n\n%s", status.Driver, formatRows(rows))
		return err
	}
	return cmd
}
