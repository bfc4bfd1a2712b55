//go:build node

package soak

import (
	"os/exec"
	"path/filepath"
	"time"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/tests/harness"
)

// swapReleases goes back to the last release's programs and forward again, under the tenants and the witnesses.
// That release can be starved and blinded, so it meets no overrunner and no fault. It must end no container.
func (s *soak) swapReleases(releaseBin string) {
	const lives = 30
	s.onRelease = true
	s.startWitnesses()
	defer s.stopWitnesses()
	defer s.startTenants()()
	restart := func() (version string) {
		s.n.Restart(harness.MPSD)
		s.n.Restart(harness.Plugin)
		version = s.n.AwaitReady().Version
		for goal := s.count(livesLived, 0) + lives; s.count(livesLived, 0) < goal && !s.t.Failed(); {
			time.Sleep(retryDelay)
		}
		return version
	}
	current := restart()
	var replaced []string
	for _, name := range []string{"mpsd", "mpshare-nri", "mpshare-hook", "mpshare"} {
		path, err := exec.LookPath(name)
		require.NoError(s.t, err)
		s.n.Must("mount", "--bind", filepath.Join(releaseBin, name), path) // Only this node sees it.
		replaced = append(replaced, path)
	}
	require.NotEqual(s.t, current, restart())
	s.n.Must("umount", append([]string{"--lazy"}, replaced...)...)
	require.Equal(s.t, current, restart())
	s.count("swaps to the last release and back", 1)
}
