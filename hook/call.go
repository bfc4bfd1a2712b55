package hook

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"
)

// runtimeCall is what matters of a command line for runc or crun.
type runtimeCall struct {
	verb, id string
	// These are the flags of the same names.
	root, log, logFormat, bundle, process string
	force                                 bool
}

var (
	runtimeVerbs = []string{
		"checkpoint", "create", "delete", "events", "exec", "features", "help", "kill", "list", "mounts",
		"pause", "ps", "restore", "resume", "run", "spec", "start", "state", "update",
	}
	flagsWithValues = []string{
		"root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager",
		"bundle", "b", "console-socket", "pid-file", "pidfd-socket", "preserve-fds", "image-path", "work-path",
		"process", "p", "cwd", "env", "e", "user", "u", "additional-gids", "g", "process-label", "apparmor", "cap", "c", "cgroup",
	}
	// longID matches the ids that podman and Docker make.
	longID = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

// parseCall never fails: it is for the runtime to refuse a command line.
func parseCall(args []string) runtimeCall {
	var c runtimeCall
	flags := map[string]*string{
		"root": &c.root, "log": &c.log, "log-format": &c.logFormat, "bundle": &c.bundle, "b": &c.bundle,
		"process": &c.process, "p": &c.process,
	}
	for i := 0; i < len(args); i++ {
		arg := args[i]
		switch {
		case strings.HasPrefix(arg, "-"):
			name, value, joined := strings.Cut(strings.TrimLeft(arg, "-"), "=")
			if !joined && slices.Contains(flagsWithValues, name) && i+1 < len(args) {
				i++
				value = args[i]
			}
			if field := flags[name]; field != nil {
				*field = value
			} else if name == "force" || name == "f" {
				c.force = value != "false"
			}
		case c.verb == "":
			if slices.Contains(runtimeVerbs, arg) { // Anything else is the value of a flag that we don't know.
				c.verb = arg
			}
		case c.verb == "exec":
			c.id = arg
			return c // The rest is the container's command.
		default:
			c.id = arg
		}
	}
	return c
}

// holderID is the container's id. One that a person chose, as with ctr, is unique only within its root.
func (c runtimeCall) holderID() string {
	if longID.MatchString(c.id) {
		return c.id
	}
	return path.Join(cmp.Or(c.root, "/"), c.id)
}
