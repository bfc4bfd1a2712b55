package gpu

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

func TestHungCallClosesItsLaneUntilItReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &deadlines{timeout: callTimeout, hung: map[int]int{}}
		calls, release := 0, make(chan struct{})
		quick := func() (int, error) { calls++; return 7, nil }
		_, err := within(d, 0, func() (int, error) { <-release; return 1, nil })
		require.ErrorIs(t, err, ErrHung)

		_, err = within(d, 0, quick)
		require.ErrorIs(t, err, ErrHung)
		require.Zero(t, calls, "it would take another thread")
		value, err := within(d, 1, quick)
		require.NoError(t, err)
		require.Equal(t, 7, value)

		close(release)
		synctest.Wait()
		_, err = within(d, 0, quick)
		require.NoError(t, err)
	})
}
