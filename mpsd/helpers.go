package mpsd

import (
	"os"

	"mpshare.dev/mpshare/mpsd/internal/canary"
	"mpshare.dev/mpshare/mpsd/internal/guardian"
)

// helpers are the processes that mpsd starts from its own program, so that they are always of its version.
var helpers = map[string]func() int{guardian.Name: guardian.Main, canary.Name: canary.Main}

// They are chosen here, and not in main, so that they work in any program that calls Run.
func init() {
	if main, isHelper := helpers[os.Args[0]]; isHelper {
		_ = os.WriteFile("/proc/self/comm", []byte(os.Args[0]), 0) // Otherwise ps shows it as "exe".
		os.Exit(main())
	}
}
