package setup

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// setting is a boolean or a number that a table must have.
type setting struct {
	table       key
	name, value string
}

func (s setting) key() key       { return s.table.child(s.name) }
func (s setting) String() string { return string(s.key()) + " = " + s.value }

// setTOML returns text with one setting made, and every other byte as it was, but for a byte order mark.
// TOML has several ways to spell a table, so it tries each place and lets the parser say which one is right.
func setTOML(text string, s setting) (string, error) {
	text = strings.TrimPrefix(text, byteOrderMark)
	before, err := parseTOML(text)
	if err != nil || before[s.key()] == s.value {
		return text, err
	}
	for _, edited := range candidateEdits(text, s) {
		after, err := parseTOML(edited)
		if err == nil && after[s.key()] == s.value && slices.Equal(before.differences(after), []key{s.key()}) {
			return edited, nil
		}
	}
	return "", fmt.Errorf("found no place for %s; add it yourself", s)
}

var (
	// assignment follows a key, up to its value.
	assignment  = regexp.MustCompile(`^[ \t]*=[ \t]*`)
	scalar      = regexp.MustCompile(`^[^\s,}#]*`)
	indentation = regexp.MustCompile(`^[ \t]*`)
)

// editor collects the texts that might make a setting. Those in first are the most natural.
type editor struct {
	text, newline string
	setting
	first, last []string
}

func candidateEdits(text string, s setting) []string {
	e := &editor{text: text, newline: "\n", setting: s}
	if strings.Contains(text, "\r\n") {
		e.newline = "\r\n"
	}
	var parser unstable.Parser
	parser.Reset([]byte(text))
	var table key
	for parser.NextExpression() {
		node := parser.Expression()
		if node.Kind == unstable.KeyValue {
			_, start, _ := keyOf(table, node)
			e.addLine(table, strings.LastIndexByte(text[:start], '\n')+1)
			e.visit(table, node)
			continue
		}
		var end int
		table, _, end = keyOf("", node)
		if length := strings.IndexByte(text[end:], '\n'); length >= 0 {
			e.addLine(table, end+length+1)
		} else if table == s.table {
			e.first = append(e.first, text+e.newline+s.name+" = "+s.value+e.newline)
		}
	}
	if s.table == "" {
		return append(e.first, s.String()+e.newline+text)
	}
	if text != "" && !strings.HasSuffix(text, "\n") {
		text += e.newline
	}
	newTable := strings.Join([]string{text, "[" + string(s.table) + "]", s.name + " = " + s.value, ""}, e.newline)
	return slices.Concat(e.first, []string{newTable}, e.last)
}

// addLine tries the setting as a line of a table.
func (e *editor) addLine(table key, at int) {
	rest, ok := e.key().below(table)
	if !ok {
		return
	}
	edited := e.text[:at] + indentation.FindString(e.text[at:]) + rest + " = " + e.value + e.newline + e.text[at:]
	if table == e.table {
		e.first = append(e.first, edited)
	} else {
		e.last = append(e.last, edited)
	}
}

// visit tries the setting in place of a value, or within an inline table.
func (e *editor) visit(table key, pair *unstable.Node) {
	k, _, end := keyOf(table, pair)
	at := end + len(assignment.FindString(e.text[end:]))
	if k == e.key() {
		e.first = slices.Insert(e.first, 0, e.text[:at]+e.value+e.text[at+len(scalar.FindString(e.text[at:])):])
	}
	rest, ok := e.key().below(k)
	if !ok || pair.Value().Kind != unstable.InlineTable {
		return
	}
	separator := " "
	for inner := pair.Value().Children(); inner.Next(); {
		if inner.Node().Kind == unstable.KeyValue {
			e.visit(k, inner.Node())
			separator = ","
		}
	}
	e.last = append(e.last, e.text[:at+1]+" "+rest+" = "+e.value+separator+e.text[at+1:])
}

// keyOf returns the key of a header or a pair, and where it is in the text.
func keyOf(table key, node *unstable.Node) (k key, start, end int) {
	k = table
	for parts := node.Key(); parts.Next(); {
		part := parts.Node()
		if k == table {
			start = int(part.Raw.Offset)
		}
		k, end = k.child(string(part.Data)), int(part.Raw.Offset+part.Raw.Length)
	}
	return k, start, end
}
