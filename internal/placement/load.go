package placement

import "mpshare.dev/mpshare/internal/booking"

// Book adds shares to what their GPUs have booked.
func Book(gpus []booking.GPU, shares []booking.Share) {
	for _, share := range shares {
		for _, slice := range share.Slices {
			for i := range gpus {
				if gpus[i].UUID == slice.UUID {
					gpus[i].Booked = gpus[i].Booked.Plus(booking.Load{Memory: slice.Memory, Compute: share.Compute, Shares: 1})
				}
			}
		}
	}
}
