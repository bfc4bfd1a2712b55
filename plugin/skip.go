package plugin

import (
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/configfile"
	"mpshare.dev/mpshare/internal/wait"
)

// maxSkipLists bounds the history. What was in force before its start is unknown.
const maxSkipLists = 64

// skipList is the config's skipContainers. The plugin reads it itself, so that a sidecar starts even when mpsd is down.
// A sidecar gets no mark, so the earlier values are kept too: they are all that shows why it has no share.
type skipList struct {
	path    string
	log     logrus.FieldLogger
	changed wait.Trigger

	// mu guards the rest.
	mu   sync.Mutex
	read os.FileInfo
	// history ends with the list in force.
	history []api.SkipList
	// broken means that the file doesn't say what that is.
	broken bool
	// predecessor means that a plugin has run here before, with lists that the history may lack.
	predecessor bool
}

// newSkipList doesn't fail on a broken file: without the plugin, annotated pods would start without a share.
func newSkipList(path, socket string, log logrus.FieldLogger) *skipList {
	s := &skipList{path: path, log: log, changed: wait.NewTrigger()}
	s.history, _ = api.ReadSkipLists(socket) // Without them, more containers get the benefit of the doubt.
	_, err := os.Stat(filepath.Join(filepath.Dir(socket), api.PluginSeenFile))
	s.predecessor = err == nil || len(s.history) > 0
	s.read, _ = os.Stat(path)
	s.loadLocked()
	return s
}

// current reads the file again if it has changed. A broken file leaves the list as it was.
func (s *skipList) current() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	info, _ := os.Stat(s.path)
	stillAbsent := info == nil && s.read == nil
	if unchanged := stillAbsent || os.SameFile(info, s.read) && info.ModTime().Equal(s.read.ModTime()); !unchanged {
		s.read = info
		s.loadLocked()
	}
	return s.history[len(s.history)-1].Patterns
}

func (s *skipList) loadLocked() {
	cfg, err := configfile.Load(s.path)
	s.broken = err != nil
	if s.broken {
		s.log.WithError(err).Warn("keeping skipContainers as it was")
		cfg = config.Default()
	}
	if len(s.history) > 0 && (s.broken || slices.Equal(s.history[len(s.history)-1].Patterns, cfg.SkipContainers)) {
		return
	}
	s.history = append(s.history, api.SkipList{Since: time.Now(), Patterns: cfg.SkipContainers})
	s.history = s.history[max(len(s.history)-maxSkipLists, 0):]
	s.changed.Fire()
}

func (s *skipList) lists() []api.SkipList {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.history)
}

func (s *skipList) notePredecessor() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.predecessor = true
}

// since returns every pattern that has been in force since a time, and whether there can have been no other.
func (s *skipList) since(t time.Time) (patterns []string, complete bool) {
	s.current()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, list := range slices.Backward(s.history) {
		patterns = append(patterns, list.Patterns...)
		if !list.Since.After(t) {
			return patterns, true
		}
	}
	return patterns, !s.broken && (!s.predecessor || changedAt(s.path).Before(t))
}

// changedAt is when a file was last written, moved or removed, or some time after that.
func changedAt(path string) time.Time {
	var stat syscall.Stat_t
	for syscall.Stat(path, &stat) != nil {
		if path == filepath.Dir(path) {
			return time.Now()
		}
		path = filepath.Dir(path)
	}
	return time.Unix(stat.Ctim.Unix())
}
