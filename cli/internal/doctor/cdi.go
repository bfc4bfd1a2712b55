package doctor

import (
	"path/filepath"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/problem"
)

func checkCDI(f *facts) outcome {
	gpus, skip := f.held()
	if len(gpus) == 0 {
		return skip
	}
	findings := f.gpuFindings(problem.CDISpecMissing)
	var kinds, specs []string
	for _, gpu := range gpus {
		if kind, _, named := strings.Cut(gpu.CDIName, "="); named {
			kinds, specs = append(kinds, kind), append(specs, gpu.CDISpec)
		}
		for _, finding := range gpu.Findings {
			// One file is the cause for all of its GPUs.
			if finding.Of(problem.CDISpecStale) && !slices.ContainsFunc(findings, func(p *problem.Problem) bool { return *p == *finding }) {
				findings = append(findings, finding)
			}
		}
	}
	for _, spec := range unique(specs) {
		if f.mpsdErr == nil && f.wantsPlugin() && f.containerd != nil && spec != "" && !f.containerd.readsSpecsIn(filepath.Dir(spec)) {
			findings = append(findings, problem.ContainerdCDIDisabled.New("containerd does not read %s, which names the GPUs", spec).
				WithRemedy("add %s to cdi_spec_dirs in containerd's config, and restart containerd", filepath.Dir(spec)))
		}
	}
	if len(kinds)+len(findings) == 0 {
		return skipped("no GPU takes shares")
	}
	return verdict(findings, "GPUs are named by "+strings.Join(unique(kinds), " and "))
}

func unique(texts []string) []string { return slices.Compact(slices.Sorted(slices.Values(texts))) }
