package plugin

import (
	"os"
	"sync"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/configfile"
)

// skipList is the config's skipContainers. The plugin reads it itself, so that a sidecar starts even when mpsd is down.
type skipList struct {
	path string
	log  logrus.FieldLogger

	mu       sync.Mutex
	read     os.FileInfo
	patterns []string
	// guessed means that the file has been broken from the start, so patterns are only the defaults.
	guessed bool
}

// newSkipList doesn't fail on a broken file: without the plugin, annotated pods would start without a share.
func newSkipList(path string, log logrus.FieldLogger) *skipList {
	s := &skipList{path: path, log: log, patterns: config.Default().SkipContainers}
	_, err := configfile.Load(path)
	s.guessed = err != nil
	s.current()
	return s
}

// neverKilled is the list by which a container with no share is left running. On a guess, any may be a sidecar.
func (s *skipList) neverKilled() []string {
	patterns := s.current()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.guessed {
		return []string{"*"}
	}
	return patterns
}

// current reads the file again if it has changed. A broken file leaves the list as it was.
func (s *skipList) current() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	info, _ := os.Stat(s.path)
	stillAbsent := info == nil && s.read == nil
	if stillAbsent || os.SameFile(info, s.read) && info.ModTime().Equal(s.read.ModTime()) {
		return s.patterns
	}
	s.read = info
	if cfg, err := configfile.Load(s.path); err != nil {
		s.log.WithError(err).Warn("keeping skipContainers as it was")
	} else {
		s.patterns, s.guessed = cfg.SkipContainers, false
	}
	return s.patterns
}
