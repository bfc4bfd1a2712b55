//go:build compat

package compat

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCommandsAndFlagsAreKept(t *testing.T) {
	release := lastRelease(t)
	require.Empty(t, missing(release.programs(t), current.programs(t)))
	var offered []string
	for _, program := range release.programs(t) {
		// A link is another name for a program, and mpshare-runtime's flags are runc's.
		if _, err := os.Readlink(release.path("bin", program)); err != nil {
			commands := release.commands(t, program)
			assert.Empty(t, missing(spellings(commands), current.accepted(t, commands)))
			offered = append(offered, spellings(commands)...)
		}
	}
	t.Logf("the release has %d commands and spellings of flags", len(offered))
	require.Subset(t, offered, []string{"mpsd -config", "mpsd --config", "mpshare-dra status -o", "mpshare daemonset agent --force-after"},
		"the release's help was not understood")
}

func TestALostCommandOrSpellingIsNoticed(t *testing.T) {
	release := lastRelease(t)
	for _, tc := range []struct{ program, change, lost string }{
		{"mpsd", `[ "$2" != -state-dir ] || set -- --help --renamed`, "mpsd -state-dir"},
		{"mpshare", `[ "$3" != --no-wait ] || set -- drain --help --renamed`, "mpshare drain --no-wait"},
		{"mpshare", `[ "$2" != connected ] || set -- daemonset renamed --help`, "mpshare daemonset connected"},
	} {
		commands := release.commands(t, tc.program)
		require.Contains(t, missing(spellings(commands), current.wrapped(t, tc.program, tc.change).accepted(t, commands)), tc.lost)
	}
}

type command struct {
	// words start with the program's name.
	words []string
	flags []flag
}

type flag struct {
	spelling string
	hasValue bool
}

func (c command) String() string { return strings.Join(c.words, " ") }

func spellings(commands []command) (all []string) {
	for _, c := range commands {
		all = append(all, c.String())
		for _, f := range c.flags {
			all = append(all, c.String()+" "+f.spelling)
		}
	}
	return all
}

var (
	listedCommand = regexp.MustCompile(`(?m)^  ([a-z][a-z-]*) +[A-Z]`)
	// A value that may be left out, as in --bundle file[="x"], counts as none.
	listedFlag = regexp.MustCompile(`(?m)^ {2,6}(?:(-\w), )?(--?\w[\w-]*)( \w+(?:\s|$))?`)
)

func (tr tree) help(t *testing.T, words []string, more ...string) (output string, ok bool) {
	t.Helper()
	return tr.run(t, words[0], slices.Concat(words[1:], []string{"--help"}, more)...)
}

// commands returns a program's commands, with the hidden ones that "help COMMAND" owns up to.
func (tr tree) commands(t *testing.T, program string) []command {
	t.Helper()
	commands := tr.commandsUnder(t, []string{program}, nil)
	listed := spellings(commands)
	if !slices.Contains(listed, program+" help") {
		return commands
	}
	for _, word := range tr.literals(t, "cli", `^([a-z]+)$`) {
		help, _ := tr.run(t, program, "help", word)
		if name := program + " " + word; !slices.Contains(listed, name) && strings.Contains(help, "Usage:\n  "+name+" ") {
			commands = append(commands, tr.commandsUnder(t, []string{program, word}, nil)...)
		}
	}
	return commands
}

// commandsUnder follows the help pages. One page may list its siblings again.
func (tr tree) commandsUnder(t *testing.T, words, siblings []string) []command {
	t.Helper()
	help, _ := tr.help(t, words)
	commands := []command{{words, flagsIn(help)}}
	var children []string
	for _, match := range listedCommand.FindAllStringSubmatch(help, -1) {
		children = append(children, match[1])
	}
	for _, child := range missing(children, siblings) {
		commands = append(commands, tr.commandsUnder(t, append(slices.Clone(words), child), children)...)
	}
	return commands
}

func flagsIn(help string) (flags []flag) {
	for _, match := range listedFlag.FindAllStringSubmatch(help, -1) {
		short, name, hasValue := match[1], match[2], match[3] != ""
		flags = append(flags, flag{name, hasValue})
		if short != "" {
			flags = append(flags, flag{short, hasValue})
		}
		if !strings.HasPrefix(name, "--") { // Go's flag package lists one dash, and takes two as well.
			flags = append(flags, flag{"-" + name, hasValue})
		}
	}
	return flags
}

// accepted tries each spelling after --help, so that nothing runs. A flag that takes a value must ask for it.
func (tr tree) accepted(t *testing.T, commands []command) (all []string) {
	t.Helper()
	for _, c := range commands {
		// A program may hand a command over to another, whose name is then in the usage line.
		usage := regexp.MustCompile(`Usage:\n  \S+ ` + strings.Join(c.words[1:], " "))
		if help, _ := tr.help(t, c.words); len(c.words) == 1 || usage.MatchString(help) {
			all = append(all, c.String())
		}
		for _, f := range c.flags {
			output, ok := tr.help(t, c.words, f.spelling)
			if f.hasValue && strings.Contains(output, "flag needs an argument") || !f.hasValue && ok {
				all = append(all, c.String()+" "+f.spelling)
			}
		}
	}
	return all
}
