package request

import (
	"maps"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/spelling"
)

const (
	variablePrefix = "MPSHARE_"
	grantedPrefix  = variablePrefix + "GRANTED_"
)

// Lone returns what a container outside Kubernetes asks for, as annotations, or nil if it asks
// nothing. A variable such as MPSHARE_MEMORY stands for its key unless an annotation says otherwise.
// An empty variable is an unset one: that is how an image's variable is taken back.
func Lone(annotations map[string]string, env []string) map[string]string {
	ours := map[string]string{}
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		rest, asks := strings.CutPrefix(name, variablePrefix)
		if !asks || strings.HasPrefix(name, grantedPrefix) {
			continue
		}
		key, known := KeyOfVariable(name)
		if !known { // It is kept, to be refused.
			key.Name = strings.ToLower(rest)
		}
		replaced := slices.ContainsFunc(key.replacedBy, func(other string) bool { _, given := annotations[Prefix+other]; return given })
		if value == "" || replaced {
			delete(ours, Prefix+key.Name)
		} else {
			ours[Prefix+key.Name] = value
		}
	}
	maps.Copy(ours, annotations)
	return Filter(ours)
}

// ParseLone reads what Lone returned: one share, with an empty name.
func ParseLone(annotations map[string]string) (Pod, error) {
	for _, annotation := range slices.Sorted(maps.Keys(annotations)) {
		rest, ours := strings.CutPrefix(annotation, Prefix)
		if !ours {
			continue
		}
		owner, name := splitKey(rest)
		switch key, known := keyNamed(name); {
		case key.PodOnly():
			return Pod{}, invalid("%s is for Kubernetes pods; drop it, as each container here has a share of its own", annotation)
		case owner != "":
			return Pod{}, invalid("%s names a container, which only a Kubernetes pod can; write %s on that container",
				spelling.Quote(annotation), nearestAnnotation(name))
		case !known:
			_, nearest := nearestKey(name)
			return Pod{}, invalid("unknown key %s; the nearest is %s, or %s as a variable",
				spelling.Quote(annotation), Prefix+nearest.Name, nearest.Variable())
		}
	}
	return ParsePod(annotations)
}
