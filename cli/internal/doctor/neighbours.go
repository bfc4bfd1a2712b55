package doctor

import (
	"slices"

	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/spelling"
)

func isAboutNeighbours(p *problem.Problem) bool {
	return slices.ContainsFunc([]problem.Kind{problem.GuardianUnsupported, problem.GuardianDown, problem.FaultSpread}, p.Of)
}

// checkNeighbours looks at what keeps one share's trouble from the others.
func checkNeighbours(f *facts) outcome {
	if f.mpsdErr != nil {
		return skipped("mpsd is down")
	}
	findings := slices.DeleteFunc(slices.Clone(f.status.Findings), func(p *problem.Problem) bool { return !isAboutNeighbours(p) })
	for _, own := range f.status.OwnServerFindings() {
		findings = append(findings, own.Problem)
	}
	switch {
	case len(findings) > 0:
		return found(findings...)
	case f.status.Config.GuardianHoldSeconds == 0:
		return skipped("mpsd runs no guardian, so a client that dies in mid-kernel can fault its neighbours")
	case f.status.Guardian.PID == 0:
		return skipped("the guardian starts with the first pool")
	}
	return passed("the guardian has " + spelling.Count(f.status.Guardian.Clients, "client"))
}
