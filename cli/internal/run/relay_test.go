package run

import (
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

type fakeCommand struct {
	ended, ownGroup bool
	got, orphansGot []os.Signal
}

func (c *fakeCommand) Signal(sig os.Signal) error {
	if c.ended {
		return os.ErrProcessDone
	}
	c.got = append(c.got, sig)
	return nil
}

func (c *fakeCommand) signalOrphans(sig syscall.Signal) { c.orphansGot = append(c.orphansGot, sig) }
func (c *fakeCommand) inKeepersGroup() bool             { return !c.ownGroup }

func TestWhichSignalsReachTheCommand(t *testing.T) {
	type channels struct {
		keeper   chan os.Signal
		launcher chan syscall.Signal
	}
	const sigint, sigterm = syscall.SIGINT, syscall.SIGTERM
	for _, tc := range []struct {
		name          string
		command       fakeCommand
		send          func(to channels)
		want, orphans []os.Signal
	}{
		{name: "one to the launcher alone", send: func(to channels) { to.launcher <- sigint }, want: []os.Signal{sigint}},
		{name: "not one to the keeper alone", send: func(to channels) { to.keeper <- sigint }},
		{name: "not the group's a second time", send: func(to channels) { to.keeper <- sigint; to.launcher <- sigint }},
		{name: "nor if the keeper sees it late", send: func(to channels) {
			to.launcher <- sigint
			time.Sleep(groupSignalWindow / 2)
			to.keeper <- sigint
		}},
		{name: "one that comes long after the group's", want: []os.Signal{sigint}, send: func(to channels) {
			to.keeper <- sigint
			time.Sleep(2 * groupSignalWindow)
			to.launcher <- sigint
		}},
		{name: "another signal beside the group's", want: []os.Signal{syscall.SIGUSR1}, send: func(to channels) {
			to.keeper <- sigint
			to.launcher <- syscall.SIGUSR1
		}},
		{name: "the group's, if it has left the group", command: fakeCommand{ownGroup: true}, want: []os.Signal{sigint}, send: func(to channels) {
			to.keeper <- sigint
			to.launcher <- sigint
		}},
		{name: "SIGTERM to the launcher", send: func(to channels) { to.launcher <- sigterm }, want: []os.Signal{sigterm}},
		{name: "SIGTERM from mpsd", send: func(to channels) { to.keeper <- sigterm }, want: []os.Signal{sigterm}},
		{name: "which orphans get once it has ended", command: fakeCommand{ended: true}, orphans: []os.Signal{sigterm}, send: func(to channels) {
			to.keeper <- sigterm
		}},
		{name: "SIGKILL, once, when the launcher dies", send: func(to channels) { close(to.launcher) }, want: []os.Signal{syscall.SIGKILL}},
		{name: "orphans outlive the launcher", command: fakeCommand{ended: true}, send: func(to channels) { close(to.launcher) }},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				to := channels{make(chan os.Signal), make(chan syscall.Signal)}
				go relay(&tc.command, to.keeper, to.launcher)
				tc.send(to)
				time.Sleep(time.Minute) // On synctest's clock.
				close(to.keeper)
				synctest.Wait()
				require.Equal(t, tc.want, tc.command.got)
				require.Equal(t, tc.orphans, tc.command.orphansGot)
			})
		})
	}
}
