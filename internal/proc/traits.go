package proc

import (
	"fmt"
	"os"
	"slices"
	"strings"
)

// Cgroup returns the process's cgroup: in v1's pids hierarchy where that is in use, or else in v2's.
func Cgroup(pid int) (string, error) {
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	return cgroupIn(string(data)), err
}

// cgroupIn splits each line in three only, as a cgroup's name may have colons.
func cgroupIn(listing string) string {
	var unified string
	for line := range strings.Lines(listing) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		switch {
		case len(fields) < 3:
		case slices.Contains(strings.Split(fields[1], ","), "pids"):
			return fields[2]
		case fields[1] == "":
			unified = fields[2]
		}
	}
	return unified
}

// UID returns the process's effective uid.
func UID(pid int) (uint32, error) {
	p, err := open(pid)
	if err != nil {
		return 0, err
	}
	status, err := p.NewStatus()
	return uint32(status.UIDs[1]), err
}

// HostUID returns our name for a uid of the process's user namespace.
func HostUID(pid int, uid uint32) (uint32, error) {
	if SharesNamespace(pid, "user") {
		return uid, nil
	}
	data, err := os.ReadFile(fmt.Sprintf("/proc/%d/uid_map", pid))
	if err != nil {
		return 0, err
	}
	for line := range strings.Lines(string(data)) {
		var inside, outside, count uint32
		if _, err := fmt.Sscan(line, &inside, &outside, &count); err == nil && uid >= inside && uid-inside < count {
			return outside + (uid - inside), nil
		}
	}
	return 0, fmt.Errorf("uid %d is not mapped in the user namespace of process %d", uid, pid)
}

// SharesNamespace reports whether the process is in our namespace of this kind, such as "pid".
// A kernel without the kind has only one.
func SharesNamespace(pid int, kind string) bool {
	ours, _ := os.Readlink("/proc/self/ns/" + kind)
	theirs, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", pid, kind))
	return ours == "" || ours == theirs
}

// Environ returns the environment that the process was started with.
func Environ(pid int) (map[string]string, error) {
	p, err := open(pid)
	if err != nil {
		return nil, err
	}
	variables, err := p.Environ()
	env := make(map[string]string, len(variables))
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		env[name] = value
	}
	return env, err
}
