package doctor

import (
	"cmp"
	"fmt"
	"strings"

	"mpshare.dev/mpshare/internal/driver"
	"mpshare.dev/mpshare/internal/refusal"
)

const drainedNode = "the node is drained, and mpsd has let go of the driver"

func checkDriver(f *facts) outcome {
	if f.status == nil {
		install, err := driver.Find(f.config.DriverRoot)
		if err != nil {
			return found(driverMissing.told(err.Error()))
		}
		return skipped(fmt.Sprintf("its files are under %s, but were not tried: %s", install.Root, f.noStatus))
	}
	if message, down := f.driverProblem(); down {
		return found(recognise(driverProblems, message).told(message))
	}
	if f.status.DriverRoot == "" {
		return skipped(drainedNode)
	}
	return passed(fmt.Sprintf("%s, under %s", f.status.Driver, f.status.DriverRoot))
}

// driverProblem returns what mpsd says of the node as a whole, which it then says of each GPU too.
func (f *facts) driverProblem() (string, bool) {
	message, notReady := strings.CutPrefix(f.status.Problem, refusal.New(refusal.NotReady, "").Error())
	return message, notReady && (len(f.status.GPUs) == 0 || f.status.GPUs[0].Closed != nil && f.status.GPUs[0].Closed.Detail == message)
}

// checkPrograms matters while a server runs, too: the next one could not start.
func checkPrograms(f *facts) outcome {
	root := f.config.DriverRoot
	if f.status != nil {
		if f.status.DriverRoot == "" {
			return skipped(drainedNode)
		}
		root = rootOf(f.mpsdPID) + f.status.DriverRoot
	}
	install, err := driver.Find(root)
	if err != nil {
		return found(driverMissing.told(err.Error()))
	}
	control, noControl := install.Program(driver.ControlProgram)
	_, noServer := install.Program(driver.ServerProgram)
	if err := cmp.Or(noControl, noServer); err != nil {
		return found(programMissing.told(err.Error()))
	}
	if cuda := install.Library(driver.CUDA); !exists(cuda) {
		return found(programMissing.told(cuda + " is missing; install the driver's CUDA library"))
	}
	return passed(control + " and its server")
}
