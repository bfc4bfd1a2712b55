// Package setup registers mpshare with the programs of a host, and takes that back.
//
// A target looks at the host and adds to a Plan, which changes nothing until it is applied.
// Applying backs up each file and records it in a journal first, so a target needs no code
// to be undone. Draining the node before that is left to the caller.
package setup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// target is a program that mpshare registers with.
type target struct {
	name string
	// plan returns an error from notApplicable if the host has no such program.
	plan func(*Plan) error
}

const containerdTarget = "containerd"

var targets = []target{
	{containerdTarget, planContainerd},
	{"podman", planPodman},
	{"docker", planDocker},
	{"nomad", planNomad},
	{unitsTarget, planUnits},
}

// Targets returns the names that Install and Undo take.
func Targets() []string {
	var names []string
	for _, t := range targets {
		names = append(names, t.name)
	}
	return names
}

// Host is the machine to set up.
type Host struct {
	// Root goes before every path. Empty means this machine's own files.
	Root string
	// BinDir has mpshare's programs.
	BinDir string
	// Containerd and ContainerdConfig are the program and its config file. Empty means those that run the pods.
	Containerd, ContainerdConfig string
}

func (h Host) path(path string) string { return filepath.Join(h.Root, path) }

func (h Host) exists(path string) bool {
	_, err := os.Stat(h.path(path))
	return err == nil
}

// program returns the path of one of mpshare's programs.
func (h Host) program(name string) (string, error) {
	path := filepath.Join(h.BinDir, name)
	if !h.exists(path) {
		return "", fmt.Errorf("%s is missing; install all of mpshare's programs in one folder", path)
	}
	return path, nil
}

type notApplicableError struct{ error }

// notApplicable says why a target doesn't apply. That is an error only if the target was asked for by name.
func notApplicable(format string, args ...any) error {
	return notApplicableError{fmt.Errorf(format, args...)}
}

func isNotApplicable(err error) bool { return errors.As(err, new(notApplicableError)) }

// Install plans the named targets or, with no names, all that the host has.
func Install(host Host, names []string) (*Plan, error) {
	p, err := newPlan(host, names)
	if err != nil {
		return nil, err
	}
	for _, t := range targets {
		if !p.covers(t.name) {
			continue
		}
		p.target = t.name
		err := t.plan(p)
		if isNotApplicable(err) && len(names) == 0 {
			p.note("Skipped %s: %v.", t.name, err)
		} else if err != nil {
			return nil, fmt.Errorf("%s: %w", t.name, err)
		}
	}
	return p, nil
}

func newPlan(host Host, names []string) (*Plan, error) {
	p := &Plan{host: host}
	for _, name := range names {
		name = strings.ToLower(strings.TrimSpace(name))
		if !slices.Contains(Targets(), name) {
			return nil, fmt.Errorf("there is no target %q; use %s", name, strings.Join(Targets(), ", "))
		}
		p.names = append(p.names, name)
	}
	return p, p.journal.load(host)
}
