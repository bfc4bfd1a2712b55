// Command mpshare plans, shows and looks after a node's GPU shares.
package main

import (
	"os"

	"mpshare.dev/mpshare/cli"
)

func main() { os.Exit(cli.Main()) }
