package kernel

// What things take on a GPU. All were measured on an H200 with driver 580, except reservedBytes.
const (
	mib           = 1 << 20
	reservedBytes = 384 * mib
	serverBytes   = 66 * mib
	// libraryBytes is what cuBLAS and cuDNN add to a context when they first run.
	libraryBytes = 73 * mib
	// overheadBytes is what NVML counts for an MPS client and its limit does not.
	overheadBytes = 2 * mib
)

// contextSizes are the sizes of one kind of context, by rising SM count.
type contextSizes []struct{ sms, mib int }

var (
	bareContext = contextSizes{{2, 58}, {12, 72}, {132, 514}}
	// The first point is not measured. It keeps PyTorch's context from being smaller than a bare one.
	pytorchContext = contextSizes{{2, 58}, {32, 172}, {66, 323}, {132, 612}}
)

// bytes interpolates between the two nearest sizes. An unknown SM count, 0, gets the largest.
func (sizes contextSizes) bytes(sms int) int {
	last := len(sizes) - 1
	if sms == 0 {
		return sizes[last].mib * mib
	}
	i := 1
	for i < last && sizes[i].sms < sms {
		i++
	}
	low, high := sizes[i-1], sizes[i]
	return (low.mib + (high.mib-low.mib)*(sms-low.sms)/(high.sms-low.sms)) * mib
}
