// Command mpshare-nomad is a Nomad device plugin that lets the scheduler count shares.
//
// Nomad counts whole devices, so each GPU is a group with a device for each GiB. The
// plugin books nothing: it turns a task's devices into a request, which the runtime
// wrapper takes to mpsd. It is a module of its own, and imports nothing of the rest,
// so that neither side's dependencies bind the other's.
package main

import (
	"fmt"
	"os"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/nomad/plugins/device"
)

// version is set by the build.
var version = "dev"

func main() {
	if len(os.Args) == 2 && os.Args[1] == "--version" {
		fmt.Println(version)
		return
	}
	log := hclog.New(&hclog.LoggerOptions{JSONFormat: true})
	device.Serve(&plugin{node: newNode("/run/mpshare/mpsd.sock", "/run/mpshare-runtime"), log: log}, log)
}
