package cli

import (
	"strings"
	"testing"
	"unicode"

	"github.com/gdamore/tcell/v2"
	"github.com/rivo/uniseg"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/size"
)

// oneGPUWith is a node with a share of 4096 MiB for each name, which uses this much.
func oneGPUWith(used *size.MiB, names ...string) api.Status {
	gpu := api.GPUStatus{Ready: true, BookedMiB: 4096, UsedMiB: used}
	gpu.UUID, gpu.Model, gpu.Usable = "GPU-a", "NVIDIA H200", 143643
	status := api.Status{Driver: "580.126.09", GPUs: []api.GPUStatus{gpu}}
	for _, name := range names {
		status.Shares = append(status.Shares, api.ShareStatus{
			Pod: name, Ceiling: 25, Taken: true, Running: []string{"app"},
			Slices: []api.SliceStatus{{UUID: "GPU-a", BookedMiB: 4096, UsedMiB: used}},
		})
	}
	return status
}

func TestTopShowsUseAgainstTheBooking(t *testing.T) {
	for want, used := range map[string]*size.MiB{
		`^  web +█{5}▒{15} 1024 +4096 +25% +running$`: new(size.MiB(1024)),
		`^  web +█{20} 4096 +4096 +25% +running$`:     new(size.MiB(4096)),
		`^  web +█{20} 4104 +4096 +25% +running$`:     new(size.MiB(4104)),
		`^  web +█{20} 4105 +4096 +25% +OVER$`:        new(size.MiB(4105)),
		`^  web +▒{20} +\? +4096 +25% +running$`:      nil,
	} {
		assert.Regexp(t, want, topFrame(oneGPUWith(used, "web"), unbounded)[topHeadingLines+1].text)
	}
}

func TestTopCutsALongNameInTheMiddle(t *testing.T) {
	line := topFrame(oneGPUWith(nil, "training-"+strings.Repeat("x", 200)+"-x2k4p"), 80)[topHeadingLines+1].text
	assert.Regexp(t, `^  training-x+…x+-x2k4p ▒`, line)
}

func TestTopFitsAnyNameInAnyWidth(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		name := rapid.StringOfN(rapid.RuneFrom([]rune("ab \n\t\x1b\"日😀\u0301\u202e")), 0, 200, -1)
		status := oneGPUWith(new(size.MiB(rapid.IntRange(0, 200000).Draw(t, "used"))), rapid.SliceOfN(name, 0, 3).Draw(t, "names")...)
		status.GPUs[0].Problem = name.Draw(t, "problem")
		width := rapid.IntRange(1, 200).Draw(t, "width")
		for _, line := range topFrame(status, width) {
			require.False(t, strings.ContainsFunc(line.text, func(r rune) bool { return !unicode.IsGraphic(r) }), "%q", line.text)
			if width >= 60 {
				require.LessOrEqual(t, uniseg.StringWidth(line.text), width, line.text)
			}
		}
	})
}

func TestTopScrollsUnderItsHeading(t *testing.T) {
	screen := tcell.NewSimulationScreen("UTF-8")
	require.NoError(t, screen.Init())
	defer screen.Fini()
	screen.SetSize(80, 6)
	view := topView{screen: screen, reading: reading{status: oneGPUWith(nil, "first", "second", "third")}}
	after := func(key tcell.Key) (shown string) {
		view.press(tcell.NewEventKey(key, 0, tcell.ModNone))
		view.draw()
		cells, _, _ := screen.GetContents()
		for _, cell := range cells {
			shown += string(cell.Runes)
		}
		return shown
	}
	assert.Regexp(t, "GPU AND SHARE.*H200.*first.*↑ 0  ↓ 2", after(tcell.KeyUp))
	assert.Regexp(t, "STATE +second.*third.*↑ 2  ↓ 0", after(tcell.KeyEnd))
	assert.Regexp(t, "STATE +first.*second.*↑ 1  ↓ 1", after(tcell.KeyUp))
}
