package setup

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"
)

var errConflict = errors.New("it has been edited where setup changed it")

// Undo plans to take back what Install did for the named targets or, with no names, for all.
// A file that has not been edited since gets its old bytes back. One that has keeps those edits.
func Undo(host Host, names []string) (*Plan, error) {
	p, err := newPlan(host, names)
	if err != nil {
		return nil, err
	}
	p.undo = true
	for _, r := range slices.Backward(p.journal.Files) {
		if !p.covers(r.Target) {
			continue
		}
		now, err := host.read(r.Path)
		if err != nil {
			p.note("Left %s as it is: %v.", r.Path, err)
			continue
		}
		original, err := p.journal.revert(r, now)
		if err != nil {
			p.note("Left %s as it is: %v. Take mpshare's settings out of it yourself.", r.Path, err)
			if p.host.exists(backupOf(r.Path)) {
				p.note("Its text from before setup stays in %s.", backupOf(r.Path))
			}
		}
		p.changes = append(p.changes, change{record: r, old: now, next: original, keepBackup: err != nil})
	}
	if slices.ContainsFunc(p.changes, func(c change) bool { return c.Target == containerdTarget }) {
		p.beforeRestart = append(p.beforeRestart, step{"containerd config dump", func(ctx context.Context) error {
			config, err := host.podRuntime()
			if err == nil {
				return config.checkLoads(ctx)
			} else if isNotApplicable(err) {
				return nil
			}
			return err
		}})
	}
	if p.covers(unitsTarget) {
		planUnitsRemoval(p)
	}
	return p, nil
}

// revert returns a file as it would be now, had setup never changed it. With an error, it returns it as it is.
func (j *journal) revert(r record, now content) (content, error) {
	if !now.exists {
		return now, nil
	}
	var original content
	if !r.Created {
		var err error
		original, err = j.host.read(backupOf(r.Path))
		if err != nil {
			return now, err
		} else if !original.exists {
			return now, errors.New("its backup is missing")
		}
	}
	written := string(r.Written)
	if now.text == written || now == original {
		return original, nil
	}
	edits, ok := udiff.Merge(udiff.Lines(written, original.text), udiff.Lines(written, now.text))
	merged, err := udiff.Apply(written, edits)
	if r.Created || !ok || err != nil || !keepsEdits(r.Path, original.text, written, now.text, merged) {
		return now, errConflict
	}
	return content{merged, true}, nil
}

// keepsEdits checks a merge of lines by its meaning. Without a table's header, say, the operator's keys would move to another table.
func keepsEdits(path string, original, written, now, merged string) bool {
	parse, ok := map[string]func(string) (settings, error){".toml": parseTOML, ".json": parseJSON}[strings.ToLower(filepath.Ext(path))]
	if !ok {
		return true
	}
	var versions []settings
	for _, text := range []string{original, written, now, merged} {
		version, err := parse(text)
		if err != nil {
			return false
		}
		versions = append(versions, version)
	}
	ours := versions[0].differences(versions[1])
	return !slices.ContainsFunc(versions[2].differences(versions[3]), func(k key) bool { return !slices.Contains(ours, k) })
}
