package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/text"
)

const (
	overduePoll = 200 * time.Millisecond
	// freeTimeout is how long the shares of containers that have been ended may take to be freed.
	freeTimeout = 5 * time.Second
	// forceTimeout covers the containers' grace period and MPS's own stop.
	forceTimeout = 2 * time.Minute
)

func newDrainCommand(g *globals) *cobra.Command {
	var undo, force, noWait bool
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "drain [GPU...]",
		Short: "Take no new shares on GPUs, and let go of them once their shares have ended",
		Long: `Take no new shares on the given GPUs (indexes or UUIDs), or on the whole node, and wait until
mpshare has let go of them. A drain lasts until --undo or a reboot, even if the wait is cut short.`,
		Example: "  mpshare drain --timeout 10m --force\n  mpshare drain 2 3\n  mpshare drain --undo",
	}
	cmd.Flags().BoolVar(&undo, "undo", false, "take shares again")
	cmd.Flags().BoolVar(&force, "force", false, "after --timeout, end the containers that still hold shares")
	cmd.Flags().BoolVar(&noWait, "no-wait", false, "return at once")
	cmd.Flags().DurationVar(&timeout, "timeout", 5*time.Minute, "how long to wait for shares to end")
	cmd.MarkFlagsMutuallyExclusive("undo", "force", "no-wait")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		gpus := strings.FieldsFunc(strings.Join(args, ","), func(r rune) bool { return r == ',' || r == ' ' })
		if len(args) > 0 && len(gpus) == 0 {
			return errors.New("an empty argument names no GPU; give none to mean the whole node")
		}
		d := drain{globals: g, cmd: cmd, request: api.DrainRequest{GPUs: gpus, Undo: undo}}
		if err := d.send(); err != nil {
			return err
		}
		switch {
		case undo:
			d.printLine(d.undoMessage())
			return nil
		case noWait:
			d.printLine("Draining. `mpshare status` shows the shares that are left.")
			return nil
		}
		if err := d.finish(timeout, force); err != nil {
			return err
		}
		d.printLine("Drained. `mpshare drain --undo` takes shares again.")
		if len(gpus) > 0 {
			d.printLine("A GPU reset or a change of MIG mode needs the driver closed too: for that, drain the whole node.")
		}
		return nil
	}
	return cmd
}

// drain is one run of the command.
type drain struct {
	*globals
	cmd     *cobra.Command
	request api.DrainRequest
	uuids   []string
	// holders are who it last said that it was waiting for.
	holders string
}

func (d *drain) printLine(line string) { _, _ = fmt.Fprintln(d.cmd.OutOrStdout(), line) }

func (d *drain) send() error {
	ctx, cancel := context.WithTimeout(d.cmd.Context(), forceTimeout)
	defer cancel()
	reply, err := api.NewClient(d.socket).Drain(ctx, d.request)
	d.uuids = reply.GPUs
	return err
}

func (d *drain) undoMessage() string {
	if status, err := d.status(d.cmd.Context()); err == nil && status.DrainedFor != "" {
		return "Your drain is undone, but the node stays drained for " + text.Clean(status.DrainedFor) + "."
	}
	return "The drain is undone."
}

func (d *drain) finish(timeout time.Duration, force bool) error {
	done, err := d.wait(timeout)
	if done || err != nil {
		return err
	}
	if !force {
		return fmt.Errorf("still held by %s after %s; end them, use --force, or take shares again with --undo", d.holders, timeout)
	}
	d.printLine("Ending the containers that hold shares on the drained GPUs.")
	d.request.Force = true
	if err := d.send(); err != nil {
		return err
	}
	done, err = d.wait(freeTimeout)
	if done || err != nil {
		return err
	}
	return fmt.Errorf("still held by %s; a pool lets go of a GPU only when it is empty, so drain its other GPUs too", d.holders)
}

// wait reports whether mpsd let go. The timeout is for shares to end; once they have, mpsd gets the time that it needs.
func (d *drain) wait(timeout time.Duration) (bool, error) {
	ctx, cancel := context.WithCancel(d.cmd.Context())
	defer cancel()
	deadline, readings := time.Now().Add(timeout), watchStatus(ctx, d.socket)
	for latest := <-readings; ; latest = d.next(readings, deadline) {
		if api.IsUnreachable(latest.err) && time.Now().Before(deadline.Add(callTimeout)) {
			continue // A drain outlasts a restart of mpsd.
		} else if latest.err != nil {
			return false, latest.err
		}
		holders, held, err := d.remaining(latest.status)
		if err != nil || (!held && holders == "") {
			return err == nil, err
		}
		if holders != d.holders && holders != "" {
			d.printLine("Waiting for " + holders + ".")
		}
		d.holders = holders
		if holders != "" && time.Now().After(deadline) {
			return false, nil
		}
		if time.Now().After(deadline.Add(forceTimeout)) {
			return false, errors.New("no share is left, but mpsd has not let go; see its log")
		}
	}
}

// next waits for a change. From the deadline on it asks instead, so that the drain never fails on an old status.
func (d *drain) next(readings <-chan reading, deadline time.Time) reading {
	select {
	case changed := <-readings:
		return changed
	case <-time.After(max(time.Until(deadline), overduePoll)):
		status, err := d.status(d.cmd.Context())
		return reading{status, err}
	}
}

// remaining returns who keeps mpsd on the drained GPUs, and whether it still holds any of them or the driver.
func (d *drain) remaining(status api.Status) (holders string, held bool, err error) {
	held = status.Starting || (status.Drained && status.DriverRoot != "")
	for _, gpu := range status.GPUs {
		if slices.Contains(d.uuids, gpu.UUID) {
			if !gpu.Draining {
				return "", false, errors.New("the drain was undone meanwhile")
			}
			held = held || gpu.Held
		}
	}
	watched := slices.Clone(d.uuids)
	for _, pool := range status.Pools {
		if overlaps(pool.GPUs, d.uuids) {
			watched = append(watched, pool.GPUs...)
		}
	}
	var names []string
	for _, share := range status.Shares {
		switch {
		case len(d.request.GPUs) == 0 || overlaps(share.GPUs, d.uuids):
			names = append(names, share.Holder().String())
		case overlaps(share.GPUs, watched):
			names = append(names, share.Holder().String()+" (on another GPU of the pool)")
		}
	}
	return strings.Join(slices.Compact(names), ", "), held, nil
}

func overlaps(a, b []string) bool {
	return slices.ContainsFunc(a, func(uuid string) bool { return slices.Contains(b, uuid) })
}
