package document

import (
	"bytes"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"
)

// A document's tree takes 40 times the room of its text, and kubectl prints a whole cluster as one List.
// The YAML parser builds only whole documents, so it is shown a long List as several short ones.
// One parser reads them all, and so an alias still finds an anchor in an earlier piece.
const (
	pieceBytes = 32 << 10
	// listBreak goes between two items. It ends one List of some kind, and starts another.
	listBreak = "kind: %[1]q\n--- " + pieceTag + "\nkind: %[1]q\nitems:\n"
	// pieceTag marks a document that a listBreak started.
	pieceTag       = "!mpshare-list-piece"
	listBreakLines = 4
)

func isListKind(object Value) bool { return strings.HasSuffix(object.Get("kind").Text(), "List") }

// breakLists returns data with a listBreak in each List after about every size bytes.
func breakLists(data []byte, size int) io.Reader {
	var parts []io.Reader
	for len(data) > 0 {
		text := data[:documentEnd(data)]
		data = data[len(text):]
		kind, breaks := findBreaks(text, size)
		start := 0
		for _, end := range breaks {
			parts = append(parts, bytes.NewReader(text[start:end]), strings.NewReader(fmt.Sprintf(listBreak, kind)))
			start = end
		}
		parts = append(parts, bytes.NewReader(text[start:]))
	}
	return io.MultiReader(parts...)
}

// documentEnd returns where the second document starts.
func documentEnd(data []byte) int {
	if at := bytes.Index(data, []byte("\n---")); at >= 0 {
		return at + 1
	}
	return len(data)
}

// findBreaks returns a List's kind, and the offsets of the items at which to break it. Any other document has none.
func findBreaks(text []byte, size int) (kind string, breaks []int) {
	if len(text) <= size {
		return "", nil
	}
	start, keyLine := itemsStart(text)
	end, last, indent := start, start, -1
	for line := range bytes.Lines(text[start:]) {
		content := bytes.TrimLeft(line, " ")
		depth := len(line) - len(content)
		if !isBlankOrComment(content) {
			if indent < 0 {
				indent = depth
			}
			isItem := depth == indent && bytes.HasPrefix(content, []byte("- "))
			if !isItem && depth <= indent {
				break
			}
			if isItem && end-last >= size {
				breaks, last = append(breaks, end), end
			}
		}
		end += len(line)
	}
	if len(breaks) == 0 {
		return "", nil
	}
	// Lines can mislead, so the parser must agree that those were a List's items. kubectl prints the kind after them.
	var rest yaml.Node
	if err := yaml.Unmarshal(append(text[:start:start], text[end:]...), &rest); err != nil || len(rest.Content) == 0 {
		return "", nil
	}
	list := Value{rest.Content[0]}
	if items := list.Get("items"); !isListKind(list) || !items.IsNull() || items.Line() != keyLine {
		return "", nil
	}
	return list.Get("kind").Text(), breaks
}

// itemsStart returns the offset after the line "items:", or the end of text, and that line's number.
func itemsStart(text []byte) (offset, number int) {
	for line := range bytes.Lines(text) {
		offset, number = offset+len(line), number+1
		if rest, found := bytes.CutPrefix(line, []byte("items:")); found && isBlankOrComment(rest) {
			break
		}
	}
	return offset, number
}

func isBlankOrComment(line []byte) bool {
	line = bytes.TrimSpace(line)
	return len(line) == 0 || line[0] == '#'
}

// moveUp takes the lines of the listBreaks before a document out of its line numbers.
func moveUp(node *yaml.Node, lines int) {
	node.Line -= lines
	for _, child := range node.Content {
		moveUp(child, lines)
	}
}
