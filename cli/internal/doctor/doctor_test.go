package doctor

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/problem"
	"mpshare.dev/mpshare/internal/proc"
)

func codesOf(findings []*problem.Problem) (codes []string) {
	for _, f := range findings {
		codes = append(codes, f.Code)
	}
	return codes
}

func TestSymptomIsHiddenWhileItsCauseShows(t *testing.T) {
	finds := func(p problem.Kind) func(*facts) outcome {
		return func(*facts) outcome { return found(p.New("staged")) }
	}
	report := judge(nil, []check{
		{"warns", finds(problem.GPUDrained), nil},
		{"cause", finds(problem.DriverMissing), []string{"warns"}},
		{"symptom", finds(problem.CDISpecMissing), []string{"cause"}},
	})
	assert.False(t, report.OK)
	assert.Equal(t, Failure, report.Checks[1].Result)
	assert.Equal(t, Check{Name: "symptom", Result: Skipped, Summary: "until the cause check passes"}, report.Checks[2])
	assert.True(t, judge(nil, []check{{"warns", finds(problem.GPUDrained), nil}}).OK)
}

func TestProcessNamedLikeAFaultIsNotThatFault(t *testing.T) {
	busy := problem.GPUInUse.New("other CUDA processes are using it (pid 7, %q)", "it does not answer; run this")
	f := &facts{status: &api.Status{Ready: true, GPUs: []api.GPUStatus{{Findings: []*problem.Problem{busy}}}}}
	assert.Empty(t, checkGPUs(f).findings)
	findings := checkConflicts(f).findings
	require.Equal(t, []string{"gpu-in-use"}, codesOf(findings))
	assert.Equal(t, problem.GPUInUse.Remedy, findings[0].Remedy)
}

func TestOldContainerdFailsUnlessItServesOnlyDocker(t *testing.T) {
	f := &facts{containerd: &containerd{Version: "v2.0.5"}, mpsdErr: os.ErrNotExist, processes: []proc.Info{{Name: "dockerd"}}}
	assert.Equal(t, Skipped, checkContainerd(f).result())
	f.processes = append(f.processes, proc.Info{Name: "kubelet"})
	assert.Equal(t, []string{"containerd-version"}, codesOf(checkContainerd(f).findings))
}

// shippedSource is the Go code under dir, without its tests.
func shippedSource(t *testing.T, dir string) string {
	var source strings.Builder
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && path != dir && (entry.Name() == "tests" || entry.Name()[0] == '.') {
			return filepath.SkipDir
		}
		if err == nil && strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") {
			var data []byte
			data, err = os.ReadFile(path)
			source.Write(data)
		}
		return err
	}))
	return source.String()
}

func TestTroubleshootingPageHasTheRealMessagesAndCodes(t *testing.T) {
	page, err := os.ReadFile("../../../docs/troubleshooting.md")
	require.NoError(t, err)
	keys := func(from, to string) (keys []string) {
		_, section, _ := strings.Cut(string(page), from)
		section, _, _ = strings.Cut(section, to)
		for _, cell := range regexp.MustCompile(`(?m)^\| [^|]*`).FindAllString(section, -1) {
			for _, key := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(cell, -1) {
				keys = append(keys, strings.Split(key[1], " … ")...)
			}
		}
		require.NotEmpty(t, keys, from)
		return keys
	}

	source := shippedSource(t, "../../..")
	for _, message := range keys("## The request is refused", "## CUDA's errors") {
		assert.True(t, strings.Contains(source, message), "no program prints %q", message)
	}
	var codes []string
	declaration := regexp.MustCompile(`\{"([a-z-]+)", (?:Failure|Warning),`)
	for _, declared := range declaration.FindAllStringSubmatch(shippedSource(t, "../../../internal/problem"), -1) {
		codes = append(codes, declared[1])
	}
	assert.ElementsMatch(t, codes, keys("## Doctor's codes", "\n## "))
}
