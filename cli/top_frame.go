package cli

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/rivo/uniseg"

	"mpshare.dev/mpshare/internal/api"
	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/internal/spelling"
	"mpshare.dev/mpshare/internal/text"
)

const (
	// unbounded is the width of a frame that goes to a pipe, where nothing is cut.
	unbounded = 0
	// wideFrom is the width that has room for BUSY and CLIENTS.
	wideFrom        = 100
	minBar, maxBar  = 6, 40
	pipedBar        = 20
	minName         = 8
	barLegend       = "█ used  ▒ booked  ░ free"
	shownKills      = 3
	topHeadingLines = 3
)

// tone is how a line stands out on a terminal. Its words say the same without it.
type tone int

const (
	toneNormal tone = iota
	toneHeading
	toneGPU
	toneWarning
	toneAlarm
)

type frameLine struct {
	text string
	tone tone
}

// topRow is a GPU, a share's part on it, or a process outside any share.
type topRow struct {
	name string
	// used is nil where NVML doesn't say. whole is the full length of the bar.
	used          *size.MiB
	booked, whole size.MiB
	// figures are USED, BOOKED, USABLE, SM, BUSY and CLIENTS.
	figures [6]string
	state   string
	tone    tone
	// note is a line of its own, below.
	note string
}

// topFrame draws a status in width columns. Its first topHeadingLines lines don't scroll.
func topFrame(status api.Status, width int) []frameLine {
	headline := fmt.Sprintf("Driver %s, %s, %s. Memory is in MiB.",
		status.Driver, spelling.Count(len(status.GPUs), "GPU"), spelling.Count(len(status.Shares), "share"))
	if len(status.GPUs) == 0 {
		return wrapped(status.Problem, width, toneAlarm)
	}
	lines := []frameLine{{text.Clean(headline), toneNormal}, {}}
	rows := []topRow{{
		name: "GPU AND SHARE", figures: [6]string{"USED", "BOOKED", "USABLE", "SM", "BUSY", "CLIENTS"}, state: "STATE", tone: toneHeading,
	}}
	for _, gpu := range status.GPUs {
		rows = append(rows, gpuRows(status, gpu)...)
	}
	lines = append(lines, layOut(rows, width)...)
	for i, ended := range status.Ended[max(len(status.Ended)-shownKills, 0):] {
		if i == 0 {
			lines = append(lines, frameLine{})
		}
		lines = append(lines, wrapped(killLine(ended), width, toneWarning)...)
	}
	return lines
}

func killLine(ended api.KillEvent) string {
	return strings.TrimSpace(recentKills(api.Status{Ended: []api.KillEvent{ended}}))
}

func gpuRows(status api.Status, gpu api.GPUStatus) []topRow {
	busy := "?"
	if gpu.BusyPercent != nil {
		busy = percent(*gpu.BusyPercent)
	}
	card := topRow{
		name: fmt.Sprintf("%d %s", gpu.Index, gpu.Model), used: gpu.UsedMiB, booked: gpu.BookedMiB, whole: gpu.Usable,
		figures: [6]string{
			mebibytes(gpu.UsedMiB), mebibytes(&gpu.BookedMiB), mebibytes(&gpu.Usable),
			percent(gpu.Booked.Compute), busy, strconv.Itoa(gpu.Clients),
		},
		state: gpuState(gpu), tone: toneGPU,
	}
	if !gpu.Ready {
		card.tone = toneWarning
	}
	if !gpu.Draining {
		card.note = gpu.Problem
	}
	rows := []topRow{card}
	for _, share := range status.Shares {
		if i := slices.IndexFunc(share.Slices, func(s api.SliceStatus) bool { return s.UUID == gpu.UUID }); i >= 0 {
			rows = append(rows, shareRow(share, share.Slices[i]))
		}
	}
	for _, p := range gpu.Outsiders {
		rows = append(rows, topRow{
			name: fmt.Sprintf("  %s (%d)", p.Name, p.PID), used: p.UsedMiB, whole: gpu.Usable,
			figures: [6]string{mebibytes(p.UsedMiB)}, state: "no share", tone: toneWarning,
		})
	}
	return rows
}

func shareRow(share api.ShareStatus, slice api.SliceStatus) topRow {
	row := topRow{
		name: "  " + holderName(share), used: slice.UsedMiB, booked: slice.BookedMiB, whole: slice.BookedMiB,
		figures: [6]string{mebibytes(slice.UsedMiB), mebibytes(&slice.BookedMiB), "", percent(share.Ceiling)}, state: "running",
	}
	if share.Container != "" {
		row.name += ":" + share.Container
	}
	if share.Isolation == booking.IsolationServer {
		row.name += " (own server)"
	}
	switch {
	case slice.Over():
		row.state, row.tone = "OVER", toneAlarm
	case !share.Taken:
		row.state = "not taken"
	case len(share.Running) == 0:
		row.state = "idle"
	}
	return row
}

// layOut gives the figures the room that they need, and divides the rest between names and bars.
func layOut(rows []topRow, width int) (lines []frameLine) {
	widths := make([]int, len(rows[0].figures))
	if width != unbounded && width < wideFrom {
		widths = widths[:4]
	}
	var name, state int
	for _, row := range rows {
		name, state = max(name, uniseg.StringWidth(text.Clean(row.name))), max(state, len(row.state))
		for j := range widths {
			widths[j] = max(widths[j], len(row.figures[j]))
		}
	}
	bar := pipedBar
	if width != unbounded {
		room := width - len(" "+"  ") - state
		for _, w := range widths {
			room -= len(" ") + w
		}
		bar = min(max(room-name, room/3, minBar), maxBar)
		name = max(min(name, room-bar), minName)
	}
	for i, row := range rows {
		drawn := row.bar(bar)
		if i == 0 {
			drawn = fit("MEMORY", bar)
		}
		line := fit(text.Clean(row.name), name) + " " + drawn
		for j, w := range widths {
			line += fmt.Sprintf(" %*s", w, row.figures[j])
		}
		lines = append(lines, frameLine{line + "  " + row.state, row.tone})
		if row.note != "" {
			lines = append(lines, wrapped("  "+row.note, width, toneWarning)...)
		}
	}
	return lines
}

// bar shows what is used over what is booked.
func (r topRow) bar(width int) string {
	cells := func(part size.MiB) int { return strings.Count(text.Bar(int64(part), int64(r.whole), width), "█") }
	used := 0
	if r.used != nil {
		used = cells(*r.used)
	}
	booked := max(cells(r.booked), used)
	return strings.Repeat("█", used) + strings.Repeat("▒", booked-used) + strings.Repeat("░", width-booked)
}

func percent(n int) string { return strconv.Itoa(n) + "%" }

func mebibytes(memory *size.MiB) string { return strings.TrimSuffix(measured(memory), "Mi") }

// fit pads or cuts text to width columns. It cuts the middle, as replicas' names differ at the end.
func fit(s string, width int) string {
	if uniseg.StringWidth(s) > width {
		head, rest := cutAt(s, width/2)
		for uniseg.StringWidth(rest) > width-width/2-1 {
			_, rest = cutAt(rest, uniseg.StringWidth(rest)-(width-width/2-1))
		}
		s = head + "…" + rest
	}
	return s + strings.Repeat(" ", max(width-uniseg.StringWidth(s), 0))
}

// cutAt splits text after at most width columns, but not before its first character.
func cutAt(s string, width int) (head, rest string) {
	rest = s
	for used := 0; rest != ""; {
		_, after, w, _ := uniseg.FirstGraphemeClusterInString(rest, -1)
		used += w
		if used > width && rest != s {
			break
		}
		rest = after
	}
	return s[:len(s)-len(rest)], rest
}

// wrapped breaks a message into lines, between words where it can.
func wrapped(message string, width int, t tone) (lines []frameLine) {
	const indent = "    "
	message = text.Clean(message)
	for width > 2*len(indent) && uniseg.StringWidth(message) > width {
		head, _ := cutAt(message, width)
		if space := strings.LastIndexByte(head, ' '); space > len(indent) {
			head = head[:space]
		}
		lines, message = append(lines, frameLine{head, t}), indent+strings.TrimLeft(message[len(head):], " ")
	}
	return append(lines, frameLine{message, t})
}
