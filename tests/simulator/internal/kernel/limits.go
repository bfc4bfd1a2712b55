package kernel

import (
	"regexp"
	"strconv"
	"strings"

	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

// limitSMs applies the lower of the server's thread percentage and the client's.
func (s *session) limitSMs(percentage float64, variable string) {
	own, err := strconv.ParseFloat(variable, 64)
	if err == nil && own > 0 {
		percentage = min(percentage, own)
	}
	if percentage >= 100 {
		return
	}
	for _, v := range s.views {
		// SMs are handed out in pairs.
		v.sms = int(float64(v.sms)*percentage/100) &^ 1
	}
}

// limitMemory applies the lower of the server's limit and the client's. One entry of the
// client's that the driver can't apply silently lifts every limit, the server's too.
func (k *kernel) limitMemory(s *session, serverMiB map[string]int, variable string) {
	own, ok := k.parseMemoryLimits(variable, s.gpus())
	if !ok {
		return
	}
	for _, v := range s.views {
		if limit, ok := own[v.gpu]; ok {
			v.limit = limit
		}
		for name, limit := range serverMiB {
			if s.server.gpus().named(name) == v.gpu {
				v.limit = min(v.limit, limit*mib)
			}
		}
	}
}

var memoryLimit = regexp.MustCompile(`^(?:(\d{1,4})|((?:GPU|MIG)-[^=]+))=(\d{1,9})([MG])B?$`)

// parseMemoryLimits reads 0=4096M,GPU-bae34403=2G into bytes by device.
func (k *kernel) parseMemoryLimits(variable string, visible Hardware) (limits map[*Device]int, ok bool) {
	if variable == "" {
		return nil, true
	}
	limits = map[*Device]int{}
	for entry := range strings.SplitSeq(variable, ",") {
		match := wire.Words(memoryLimit.FindStringSubmatch(entry))
		index, uuid, amount, unit := match.At(1), match.At(2), match.Int(3), match.At(4)
		d := visible.named(index + uuid)
		if d == nil || uuid != "" && k.driver.Branch() < 580 {
			return nil, false
		}
		limits[d] = amount * mib
		if unit == "G" {
			limits[d] *= 1024
		}
	}
	return limits, true
}
