package doctor

import (
	"cmp"
	"fmt"

	"mpshare.dev/mpshare/cli/internal/hostproc"
	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/problem"
)

const drainedNode = "the node is drained, and mpsd has let go of the driver"

func checkDriver(f *facts) outcome {
	if f.status == nil {
		install, err := driver.Find(f.config.DriverRoot)
		if err != nil {
			return found(problem.From(err, problem.DriverMissing))
		}
		return skipped(fmt.Sprintf("its files are under %s, but were not tried: %s", install.Root, f.noStatus))
	}
	if f.status.Fault != nil {
		return found(f.status.Fault)
	}
	if f.status.DriverRoot == "" {
		return skipped(drainedNode)
	}
	return passed(fmt.Sprintf("%s, under %s", f.status.Driver, f.status.DriverRoot))
}

// checkPrograms matters while a server runs, too: the next one could not start.
func checkPrograms(f *facts) outcome {
	root := f.config.DriverRoot
	if f.status != nil {
		if f.status.DriverRoot == "" {
			return skipped(drainedNode)
		}
		root = hostproc.Root(f.mpsdPID) + f.status.DriverRoot
	}
	install, err := driver.Find(root)
	if err != nil {
		return found(problem.From(err, problem.DriverMissing))
	}
	control, noControl := install.Program(driver.ControlProgram)
	_, noServer := install.Program(driver.ServerProgram)
	if err := cmp.Or(noControl, noServer, install.CheckCUDA()); err != nil {
		return found(problem.From(err, problem.MPSProgramMissing))
	}
	return passed(control + " and its server")
}
