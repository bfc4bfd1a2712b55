package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// cgroupsVariable tells init which cgroups to join.
	cgroupsVariable = "TESTNODE_CGROUPS"
)

// cgroups are a node's own cgroups on the host, one in each hierarchy. They are held
// open and locked, which tells a live node's from those of one that was killed.
type cgroups []*os.File

func hierarchies() ([]*mountinfo.Info, error) {
	return mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return !strings.HasPrefix(m.FSType, "cgroup") || !strings.HasPrefix(m.Mountpoint, cgroupRoot), false
	})
}

// controllers are the mount options that name a v1 hierarchy.
func controllers(m *mountinfo.Info) []string {
	return slices.DeleteFunc(strings.Split(m.VFSOptions, ","), func(option string) bool {
		name, _, _ := strings.Cut(option, "=")
		return slices.Contains([]string{"rw", "ro", "seclabel", "xattr", "clone_children", "favordynmods", "release_agent"}, name)
	})
}

// parentCgroup is where a node's cgroup goes. On v1 that is under ours, so that our limits
// hold. On v2 it can't be: a cgroup that holds processes hands no controllers down.
func parentCgroup(m *mountinfo.Info, ours string) string {
	for line := range strings.Lines(ours) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if m.FSType == "cgroup" && slices.Contains(controllers(m), strings.Split(fields[1], ",")[0]) {
			return filepath.Join(m.Mountpoint, strings.TrimPrefix(fields[2], m.Root))
		}
	}
	return m.Mountpoint
}

// newCgroups returns those that it has made even when it fails.
func newCgroups() (groups cgroups, err error) {
	mounts, err := hierarchies()
	if err != nil {
		return nil, err
	}
	ours, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	name := "testnode-" + rand.Text()[:10]
	for _, m := range mounts {
		if m.Mountpoint == cgroupRoot { // v2. Any container runtime turns these on, and systemd mostly has.
			for _, controller := range []string{"cpu", "cpuset", "memory", "pids"} {
				_ = writeFile(cgroupRoot+"/cgroup.subtree_control", "+"+controller)
			}
		}
		group, err := newCgroup(parentCgroup(m, string(ours)), name)
		if err != nil {
			return groups, fmt.Errorf("make the node's cgroup: %w", err)
		}
		groups = append(groups, group)
		if !slices.Contains(controllers(m), "cpuset") {
			continue
		}
		for _, file := range []string{"/cpuset.cpus", "/cpuset.mems"} { // An empty cpuset takes no process.
			if err := copyFile(filepath.Dir(group.Name())+file, group.Name()+file); err != nil {
				return groups, err
			}
		}
	}
	return groups, nil
}

// newCgroup also removes what killed nodes have left beside it.
func newCgroup(parent, name string) (*os.File, error) {
	// With the parent locked, no other node is between making its cgroup and locking it.
	guard, err := lockDir(parent, unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer guard.Close()
	others, _ := filepath.Glob(parent + "/testnode-*")
	for _, other := range others {
		if stale, err := lockDir(other, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			cgroups{stale}.thaw()
			_ = removeCgroup(other)
			stale.Close()
		}
	}
	dir := filepath.Join(parent, name)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return nil, err
	}
	return lockDir(dir, unix.LOCK_EX)
}

func lockDir(path string, how int) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), how); err != nil {
		dir.Close()
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return dir, nil
}

func (c cgroups) String() string {
	var dirs []string
	for _, group := range c {
		dirs = append(dirs, group.Name())
	}
	return strings.Join(dirs, string(filepath.ListSeparator))
}

// thaw lets paused containers die: v1's freezer holds even SIGKILL back.
func (c cgroups) thaw() {
	for _, group := range c {
		for _, dir := range subtree(group.Name()) {
			_ = os.WriteFile(dir+"/freezer.state", []byte("THAWED"), 0)
		}
	}
}

func (c cgroups) remove() error {
	var errs []error
	for _, group := range c {
		errs = append(errs, poll(30*time.Second, func() error { return removeCgroup(group.Name()) }), group.Close())
	}
	return errors.Join(errs...)
}

func removeCgroup(root string) error {
	for _, dir := range slices.Backward(subtree(root)) {
		if err := unix.Rmdir(dir); err != nil {
			return fmt.Errorf("remove cgroup %s: %w", dir, err)
		}
	}
	return nil
}

// subtree lists a cgroup and those under it, parents first.
func subtree(root string) (dirs []string) {
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

func joinCgroups() error {
	for _, dir := range filepath.SplitList(os.Getenv(cgroupsVariable)) {
		if err := writeFile(dir+"/cgroup.procs", "0"); err != nil {
			return err
		}
	}
	return os.Unsetenv(cgroupsVariable)
}

// mountSys mounts /sys afresh, to show the node's own network devices and cgroup roots.
func mountSys() error {
	mounts, err := hierarchies()
	if err != nil {
		return err
	}
	if err := unix.Unmount(cgroupRoot, unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount %s: %w", cgroupRoot, err)
	}
	if err := mount("sysfs", "/sys", ""); err != nil {
		return err
	}
	if len(mounts) == 1 && mounts[0].Mountpoint == cgroupRoot {
		return mountUnified()
	}
	if err := mount("tmpfs", cgroupRoot, "mode=755"); err != nil {
		return err
	}
	for _, m := range mounts {
		if err := mount(m.FSType, m.Mountpoint, strings.Join(controllers(m), ",")); err != nil {
			return err
		}
		if names := strings.Split(filepath.Base(m.Mountpoint), ","); len(names) > 1 {
			for _, name := range names {
				if err := os.Symlink(m.Mountpoint, filepath.Join(cgroupRoot, name)); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// mountUnified mounts cgroup v2, and empties its root so that it can hand controllers down.
func mountUnified() error {
	if err := mount("cgroup2", cgroupRoot, ""); err != nil {
		return err
	}
	if have, _ := os.ReadFile(cgroupRoot + "/cgroup.controllers"); !slices.Contains(strings.Fields(string(have)), "cpu") {
		return fmt.Errorf("runc needs the cpu controller; add +cpu to %s/cgroup.subtree_control, which must hold no process", cgroupRoot)
	}
	for _, pid := range []int{1, os.Getpid()} {
		if err := writeFile(cgroupRoot+"/init/cgroup.procs", strconv.Itoa(pid)); err != nil {
			return err
		}
	}
	return nil
}
