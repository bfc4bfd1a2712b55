package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"mpshare.dev/mpshare/cli/internal/setup"
	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/driver"
)

// setupRun is one run of the command.
type setupRun struct {
	*globals
	host                         setup.Host
	dryRun, undo, restart, force bool
	timeout                      time.Duration
}

func newSetupCommand(g *globals) *cobra.Command {
	s := &setupRun{globals: g}
	cmd := &cobra.Command{
		Use:   "setup [TARGET...]",
		Short: "Register mpshare with this host's container runtimes and systemd",
		Long: `Register mpshare with each target that this host has, or with those named: ` + strings.Join(setup.Targets(), ", ") + `.

Other settings and comments stay, and each file is backed up under /var/lib/mpshare first. Running it
again changes nothing. It starts mpshare's own daemons, and restarts other programs only with --restart.

--undo drains the node, stops mpshare and restores the files.`,
		Example:   "  mpshare setup --dry-run\n  mpshare setup --restart\n  mpshare setup containerd\n  mpshare setup --undo --timeout 10m",
		ValidArgs: setup.Targets(),
		RunE:      s.run,
	}
	flags := cmd.Flags()
	flags.BoolVar(&s.dryRun, "dry-run", false, "show the changes, and make none")
	flags.BoolVar(&s.undo, "undo", false, "take back what setup did")
	flags.BoolVar(&s.restart, "restart", false, "restart the programs whose configs setup has changed")
	flags.DurationVar(&s.timeout, "timeout", 5*time.Minute, "with --undo, how long to wait for shares to end")
	flags.BoolVar(&s.force, "force", false, "with --undo, end the containers that still hold shares after --timeout")
	flags.StringVar(&s.host.Containerd, "containerd", "", "containerd's `program`, if setup does not find it")
	flags.StringVar(&s.host.ContainerdConfig, "containerd-config", "", "containerd's config `file`, if setup does not find it")
	return cmd
}

func (s *setupRun) run(cmd *cobra.Command, targets []string) error {
	if !s.undo && (s.force || cmd.Flags().Changed("timeout")) {
		return errors.New("--force and --timeout go with --undo")
	}
	err := s.execute(cmd, targets)
	if errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0 {
		return fmt.Errorf("%w; run this as root", err)
	}
	return err
}

func (s *setupRun) execute(cmd *cobra.Command, targets []string) error {
	self, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find mpshare's own folder: %w", err)
	}
	s.host.BinDir = filepath.Dir(self)
	if s.host.ContainerdConfig != "" {
		s.host.ContainerdConfig, err = filepath.Abs(s.host.ContainerdConfig)
		if err != nil {
			return err
		}
	}
	makePlan := setup.Install
	if s.undo {
		makePlan = setup.Undo
	}
	plan, err := makePlan(s.host, targets)
	if err != nil {
		return err
	}
	if s.dryRun {
		plan.Show(cmd.OutOrStdout(), s.restart)
		return nil
	}
	if plan.Drains {
		if err := s.drain(cmd); err != nil {
			return fmt.Errorf("nothing was removed, as the node could not be drained: %w", err)
		}
	}
	return plan.Apply(cmd.Context(), cmd.OutOrStdout(), s.restart)
}

func (s *setupRun) drain(cmd *cobra.Command) error {
	startErr := s.host.StartMpsd(cmd.Context())
	d := drain{globals: s.globals, cmd: cmd}
	switch err := d.send(); {
	case err == nil:
		err = d.finish(s.timeout, s.force)
		if err != nil && d.holders != "" && !s.force {
			return fmt.Errorf("it is still held by %s; end them and try again, or run `mpshare setup --undo --force`. "+
				"It takes no new shares until `mpshare drain --undo`", d.holders)
		}
		return err
	case !api.IsUnreachable(err):
		return err
	}
	if running, err := driver.MPSProcesses(); err != nil || len(running) > 0 {
		return errors.Join(errors.New("MPS is running, and only mpsd can end it; start mpsd, or reboot"), startErr)
	}
	return nil // An mpsd that has never worked must not keep mpshare from being removed.
}
