// Package dra is mpshare-dra, which lets the stock kube-scheduler see shares.
//
// On each node, package agent publishes the GPUs and books what the scheduler chose. Package webhook
// turns a pod's annotations into something that the scheduler counts. They meet in two formats:
// package inventory's for GPUs, and package claim's for requests. Neither decides whether a share
// is granted: mpsd does.
package dra

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/kubernetes"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/internal/version"
	"mpshare.dev/mpshare/plugin/dra/internal/agent"
	"mpshare.dev/mpshare/plugin/dra/internal/kube"
	"mpshare.dev/mpshare/plugin/dra/internal/report"
	"mpshare.dev/mpshare/plugin/dra/internal/webhook"
)

const modeUsage = "auto, dra or totals"

// runner runs a command, whose flags have been read.
type runner func(context.Context, kubernetes.Interface, *logrus.Logger) error

// Main runs the program's command line, and exits if that fails.
func Main() {
	const statusHelp = "Show the cluster's GPUs and who holds shares of them"
	root := newCommand("mpshare-dra", statusHelp, statusFlags)
	root.AddCommand(
		newCommand("status", statusHelp+" (the default)", statusFlags),
		newCommand("node", "Publish this node's GPUs, and book what the scheduler chose", nodeFlags),
		newCommand("webhook", "Turn pods' annotations into what the scheduler counts", webhookFlags),
	)
	service.Main(root)
}

func newCommand(name, help string, define func(*pflag.FlagSet) runner) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: help, Version: version.Version}
	kubeconfig := cmd.Flags().String("kubeconfig", "", "a `file` in place of $KUBECONFIG, ~/.kube/config or the pod's account")
	kubeContext := cmd.Flags().String("context", "", "the `name` of a context in that file")
	run := define(cmd.Flags())
	return service.Command(cmd, func(ctx context.Context, log *logrus.Logger) error {
		client, err := kube.Connect(*kubeconfig, *kubeContext)
		if err == nil {
			err = run(ctx, client, log)
		}
		if err != nil && (name == "status" || !cmd.HasParent()) { // A person reads this, not a log collector.
			fmt.Fprintln(os.Stderr, "mpshare:", err)
			os.Exit(1)
		}
		return err
	})
}

func statusFlags(flags *pflag.FlagSet) runner {
	output := flags.StringP("output", "o", "table", "table, json or yaml")
	return func(ctx context.Context, client kubernetes.Interface, _ *logrus.Logger) error {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		cluster, err := report.Read(ctx, client)
		if err != nil {
			return err
		}
		return cluster.Print(os.Stdout, *output)
	}
}

func nodeFlags(flags *pflag.FlagSet) runner {
	options := agent.Options{Mode: kube.Auto}
	flags.Var(&options.Mode, "mode", modeUsage)
	flags.StringVar(&options.Node, "node", os.Getenv("NODE_NAME"), "this node's `name`")
	flags.StringVar(&options.Socket, "socket", api.DefaultSocket, "mpsd's `socket`")
	flags.StringVar(&options.KubeletDir, "kubelet-dir", "/var/lib/kubelet", "kubelet's root `directory`")
	return func(ctx context.Context, client kubernetes.Interface, log *logrus.Logger) error {
		return agent.Run(ctx, client, options, log)
	}
}

func webhookFlags(flags *pflag.FlagSet) runner {
	options := webhook.Options{Mode: kube.Auto}
	flags.Var(&options.Mode, "mode", modeUsage)
	flags.StringVar(&options.ConfigFile, "config", config.DefaultPath, "mpsd's config `file`, for minMemory, skipContainers and namespaces")
	flags.StringVar(&options.Address, "address", ":9443", "the `address` to listen on")
	flags.StringVar(&options.Secret, "secret", "", "the `name` of the Secret that keeps its certificate")
	flags.StringVar(&options.Namespace, "namespace", "", "that Secret's `namespace`")
	flags.StringVar(&options.Configuration, "configuration", "", "the `name` of its MutatingWebhookConfiguration")
	flags.DurationVar(&options.EvictAfter, "evict-after", time.Minute, "in mode totals, how long a node may refuse a pod; 0 never evicts")
	return func(ctx context.Context, client kubernetes.Interface, log *logrus.Logger) error {
		return webhook.Run(ctx, client, options, log)
	}
}
