package mpsd

import (
	"os"
	"slices"
	"sync"

	"mpshare.dev/mpshare/internal/api"
)

// sessions counts the NRI plugins that are connected: one, or two during an upgrade.
type sessions struct {
	// marker is a file that tells the next mpsd, and the next plugin, that one has connected.
	marker string

	mu      sync.Mutex
	open    int
	runtime api.Runtime
}

// expected reports whether a runtime on this node takes NRI plugins, and so may know of pods.
func (s *sessions) expected() bool {
	return slices.ContainsFunc([]string{s.marker, "/run/nri/nri.sock"}, func(path string) bool {
		_, err := os.Stat(path)
		return err == nil
	})
}

func (s *sessions) add(runtime api.Runtime) (remove func()) {
	_ = os.WriteFile(s.marker, nil, 0o600) // Nothing depends on it alone.
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open++
	s.runtime = runtime
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.open--
	}
}

func (s *sessions) status() api.PluginStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == 0 {
		return api.PluginStatus{}
	}
	return api.PluginStatus{Connected: true, Runtime: s.runtime}
}
