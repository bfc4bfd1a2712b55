package plan

import (
	"cmp"
	"fmt"
	"maps"
	"math/big"
	"regexp"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/manifest"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
)

var (
	// gpuResource matches the resources for which another plugin hands out a GPU.
	gpuResource = regexp.MustCompile(`^nvidia\.com/(gpu|gpu\.shared|gpu-\d+gb|mig-.+)$`)
	nosResource = regexp.MustCompile(`^nvidia\.com/gpu-(\d+)gb$`)
	kaiKey      = regexp.MustCompile(`^nvidia\.com/container\.([^.]+)\.(gpu-memory\.(?:request|limit)|gpus\.devices|gpu-compute\.mode)$`)

	// unsupportedAnnotations are other tools' annotations for which mpshare has nothing.
	unsupportedAnnotations = []string{
		"nvidia.com/nouse-gputype", "nvidia.com/nouse-gpuuuid", "nvidia.com/numa-bind", "nvidia.com/vgpu-mode",
		"hami.io/gpu-scheduler-policy", "hami.io/node-scheduler-policy",
	}
)

// otherGPUResource returns the resource by which a container gets a GPU from another plugin, if it does.
func otherGPUResource(c manifest.Container) string {
	for _, name := range slices.Sorted(maps.Keys(c.Resources)) {
		if gpuResource.MatchString(name) && c.Resources[name] != "0" {
			return name
		}
	}
	return ""
}

// formatAnnotation spells one annotation as a manifest would.
func formatAnnotation(container, key, value string) string {
	return fmt.Sprintf("%s: %q", request.Annotation(container, key), value)
}

// migrationAdvice translates other GPU sharing tools' spellings into ours.
func migrationAdvice(w *workload) []string {
	pod := w.Template
	var advice []string
	for _, a := range pod.Annotations {
		if ours, known := fromAnnotation(a.Key, a.Value); ours != "" {
			advice = append(advice, fmt.Sprintf("%s is another tool's annotation; for mpshare write %s", a.Key, ours))
		} else if known {
			advice = append(advice, fmt.Sprintf("%s is another tool's annotation, and mpshare has no key for it; drop it", a.Key))
		}
	}
	for _, c := range pod.Containers {
		name := c.Name
		if len(pod.Containers) == 1 {
			name = ""
		}
		if theirs, ours := fromResources(name, c); len(ours) > 0 && w.asks(c.Name) {
			advice = append(advice, fmt.Sprintf("container %q has a share, and asks another tool for %s; drop that",
				c.Name, strings.Join(theirs, ", ")))
		} else if len(ours) > 0 {
			advice = append(advice, fmt.Sprintf("container %q asks another tool for %s; for mpshare drop that, and annotate the pod with %s",
				c.Name, strings.Join(theirs, ", "), strings.Join(ours, ", ")))
		}
	}
	return advice
}

func fromAnnotation(key, value string) (ours string, known bool) {
	switch key {
	case "gpu-fraction":
		percent := "N"
		if part, err := size.Number(value); err == nil {
			percent = size.Decimal(part.Mul(part, big.NewRat(100, 1)))
		}
		return formatAnnotation("", request.KeyMemory, percent+"%"), true
	case "gpu-memory":
		return formatAnnotation("", request.KeyMemory, bareMiB(value)), true
	case "gpu-fraction-num-devices":
		return formatAnnotation("", request.KeyGPUs, value), true
	case "gpu-fraction-container-name":
		return formatAnnotation("", request.KeyContainers, value), true
	case "nvidia.com/use-gputype":
		return formatAnnotation("", request.KeyModel, value), true
	case "nvidia.com/use-gpuuuid":
		return formatAnnotation("", request.KeyUUID, value), true
	}
	switch found := kaiKey.FindStringSubmatch(key); {
	case found == nil:
		return "", slices.Contains(unsupportedAnnotations, key)
	case found[2] == "gpus.devices":
		return formatAnnotation(found[1], request.KeyUUID, value), true
	case found[2] == "gpu-compute.mode":
		return "", true
	default:
		return formatAnnotation(found[1], request.KeyMemory, value), true
	}
}

// bareMiB gives a unit to a count of MiB. Kubernetes prints a resource of 3000 as 3k.
func bareMiB(value string) string {
	if thousands, short := strings.CutSuffix(value, "k"); short {
		return thousands + "000Mi"
	}
	if _, err := size.Number(value); err != nil {
		return value
	}
	return value + "Mi"
}

// fromResources returns a container's resources that are other tools', and our annotations for them.
func fromResources(name string, c manifest.Container) (theirs, ours []string) {
	take := func(resource string) string {
		if c.Resources[resource] != "" {
			theirs = append(theirs, resource)
		}
		return c.Resources[resource]
	}
	add := func(key, value string) { ours = append(ours, formatAnnotation(name, key, value)) }
	resource := otherGPUResource(c)
	count := take(resource)
	memory, percent := take("nvidia.com/gpumem"), take("nvidia.com/gpumem-percentage")
	cores, priority := take("nvidia.com/gpucores"), take("nvidia.com/priority")
	hasCores := cores != "" && cores != "0"
	switch nos := nosResource.FindStringSubmatch(resource); {
	case len(theirs) == 0:
		return nil, nil
	case memory != "":
		add(request.KeyMemory, bareMiB(memory))
	case percent != "" || hasCores:
		add(request.KeyMemory, cmp.Or(percent, "100")+"%")
	case nos != nil:
		add(request.KeyMemory, nos[1]+"G")
	case resource == "nvidia.com/gpu.shared":
		ours = append(ours, formatAnnotation(name, request.KeyFraction, "1/N")+" (N is the device plugin's replicas)")
	case resource == "nvidia.com/gpu":
		ours = append(ours, formatAnnotation(name, request.KeyFraction, "1")+` (or "1/N" where the device plugin makes N replicas)`)
	default:
		add(request.KeyFraction, "1")
	}
	if profile, isMIG := strings.CutPrefix(resource, "nvidia.com/mig-"); isMIG {
		add(request.KeyModel, profile)
	}
	if hasCores {
		add(request.KeyCompute, cores)
	}
	if count != "" && count != "1" {
		add(request.KeyGPUs, count)
	}
	if priority == "0" {
		add(request.KeyPriority, "normal")
	} else if priority != "" {
		add(request.KeyPriority, "low")
	}
	return theirs, ours
}

func fromClaim(claim manifest.MPSClaim) string {
	ours := formatAnnotation("", request.KeyMemory, cmp.Or(claim.Memory, "100%"))
	if claim.Compute != "" {
		ours += ", " + formatAnnotation("", request.KeyCompute, claim.Compute)
	}
	return ours
}
