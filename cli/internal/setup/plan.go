package setup

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"mpshare.dev/mpshare/internal/text"
)

// Plan is what setup is about to do.
type Plan struct {
	host    Host
	journal journal
	// names are the targets that were asked for, and target is the one being planned.
	names  []string
	target string
	undo   bool

	before  []step
	changes []change
	after   []step
	notes   []string
	// drains is set when the plan stops mpsd for good.
	drains bool
}

// change is one file's.
type change struct {
	record
	old, next content
	// keepBackup is set when undoing has to leave the file to the operator.
	keepBackup bool
}

// step is an action other than a change to a file.
type step struct {
	name string
	run  func(context.Context) error
}

// service is a command that makes a program read its config again. The zero value is for a program that needs none.
type service []string

func restart(unit string) service { return service{"systemctl", "restart", unit} }

func command(args ...string) step {
	return step{strings.Join(args, " "), func(ctx context.Context) error {
		if out, err := exec.CommandContext(ctx, args[0], args[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, strings.TrimSpace(string(out)))
		}
		return nil
	}}
}

func (p *Plan) covers(target string) bool {
	return len(p.names) == 0 || slices.Contains(p.names, target)
}

// note tells the operator something, after the changes.
func (p *Plan) note(format string, args ...any) {
	p.notes = append(p.notes, fmt.Sprintf(format, args...))
}

// write plans a file's whole text, once for each file. If that is a change, reader must then read it again.
func (p *Plan) write(path, text string, reader service) error {
	old, err := p.host.read(path)
	if next := (content{text, true}); err == nil && old != next {
		p.changes = append(p.changes, change{record: record{Target: p.target, Path: path, Reader: reader}, old: old, next: next})
	}
	return err
}

// Drains reports whether the node must be drained before Apply.
func (p *Plan) Drains() bool { return p.drains }

// Show writes what Apply would do.
func (p *Plan) Show(out io.Writer, restart bool) {
	if p.drains {
		say(out, "Would drain the node.")
	}
	for _, s := range p.before {
		say(out, "Would run: %s", s.name)
	}
	for _, c := range p.changes {
		label := func(c2 content) string { return map[bool]string{true: c.Path, false: "/dev/null"}[c2.exists] }
		diff := udiff.Unified(label(c.old), label(c.next), c.old.text, c.next.text)
		for line := range strings.Lines(diff) {
			say(out, "%s", strings.ReplaceAll(strings.TrimRight(line, "\r\n"), "\t", "    "))
		}
	}
	for _, s := range p.steps(restart) {
		say(out, "Would run: %s", s.name)
	}
	p.conclude(out, restart)
}

// Apply carries out the plan. With restart, that includes restarting other programs than mpshare's own.
func (p *Plan) Apply(ctx context.Context, out io.Writer, restart bool) error {
	steps := p.steps(restart)
	if err := run(ctx, out, p.before); err != nil {
		return err
	}
	for _, c := range p.changes {
		if err := p.commit(out, c); err != nil {
			return err
		}
	}
	if err := run(ctx, out, steps); err != nil {
		return err
	}
	if restart {
		if err := p.journal.restarted(p.covers); err != nil {
			return err
		}
	}
	p.conclude(out, restart)
	return nil
}

func (p *Plan) commit(out io.Writer, c change) error {
	if now, err := p.host.read(c.Path); err != nil || now != c.old {
		return cmp.Or(err, fmt.Errorf("%s has just been changed by something else; run this again", c.Path))
	}
	if !p.undo {
		if err := p.journal.remember(c); err != nil {
			return fmt.Errorf("back up %s: %w", c.Path, err)
		}
	}
	if c.next != c.old {
		if err := p.host.store(c.Path, c.next); err != nil {
			return err
		}
	}
	switch {
	case c.next == c.old:
	case !c.next.exists:
		say(out, "Removed %s", c.Path)
	case p.undo:
		say(out, "Restored %s", c.Path)
	case c.old.exists:
		say(out, "Changed %s (backup: %s)", c.Path, backupOf(c.Path))
	default:
		say(out, "Created %s", c.Path)
	}
	if p.undo {
		return p.journal.forget(c.Path, c.keepBackup)
	}
	return nil
}

// steps are what follows the changes. mpshare's own daemons come first, so that the plugin is waiting when containerd is back.
func (p *Plan) steps(restart bool) []step {
	steps := slices.Clone(p.after)
	if restart {
		for _, reader := range p.readers(true) {
			steps = append(steps, command(reader...))
		}
	}
	return steps
}

// readers are the programs that have yet to read this plan's changes and, with earlier, those of earlier runs.
func (p *Plan) readers(earlier bool) (readers []service) {
	add := func(reader service) {
		if len(reader) > 0 && !slices.ContainsFunc(readers, func(r service) bool { return slices.Equal(r, reader) }) {
			readers = append(readers, reader)
		}
	}
	for _, c := range p.changes {
		if c.old != c.next {
			add(c.Reader)
		}
	}
	for _, r := range p.journal.Files {
		if earlier && r.Unread && p.covers(r.Target) {
			add(r.Reader)
		}
	}
	return readers
}

func (p *Plan) conclude(out io.Writer, restart bool) {
	for _, note := range p.notes {
		say(out, "%s", note)
	}
	if len(p.before)+len(p.changes)+len(p.steps(restart)) == 0 {
		say(out, "Nothing to change.")
	}
	if !restart {
		for _, reader := range p.readers(false) {
			say(out, "The change takes effect after: %s", strings.Join(reader, " "))
		}
	}
}

func run(ctx context.Context, out io.Writer, steps []step) error {
	for _, s := range steps {
		say(out, "Running: %s", s.name)
		if err := s.run(ctx); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	return nil
}

func say(out io.Writer, format string, args ...any) {
	_, _ = fmt.Fprintln(out, text.Clean(fmt.Sprintf(format, args...)))
}
