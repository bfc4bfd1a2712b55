package service

import (
	"context"

	"github.com/coreos/go-systemd/v22/daemon"

	"mpshare.dev/mpshare/internal/wait"
)

// NotifySystemd reports ready, and then feeds the unit's watchdog while alive holds, until ctx ends.
// Without systemd it does nothing.
func NotifySystemd(ctx context.Context, alive func() bool) {
	_, _ = daemon.SdNotify(false, daemon.SdNotifyReady)
	interval, _ := daemon.SdWatchdogEnabled(false)
	for interval > 0 && ctx.Err() == nil {
		if alive() {
			_, _ = daemon.SdNotify(false, daemon.SdNotifyWatchdog)
		}
		wait.Sleep(ctx, interval/3)
	}
}
