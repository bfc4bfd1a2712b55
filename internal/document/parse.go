package document

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

var errSyntax = errors.New("neither YAML nor JSON")

// Each calls visit with every document in data that is not empty, in order.
func Each(data []byte, limit Limit, visit func(Value) error) error {
	data, err := decodeText(data, limit)
	if err != nil {
		return err
	}
	if isJSON(data) {
		return eachJSON(data, visit)
	}
	return eachYAML(bytes.NewReader(data), data, limit, visit)
}

// Collect joins what read makes of each document in data. So that memory stays small, read may get a
// Kubernetes List as several, each with its kind and some of its items. It may get a document twice.
func Collect[T any](data []byte, limit Limit, read func(Value) ([]T, error)) ([]T, error) {
	return collect(data, limit, pieceBytes, read)
}

func collect[T any](data []byte, limit Limit, pieceSize int, read func(Value) ([]T, error)) ([]T, error) {
	data, err := decodeText(data, limit)
	if err != nil {
		return nil, err
	}
	var all []T
	visit := func(v Value) error {
		some, err := read(v)
		all = append(all, some...)
		return err
	}
	if isJSON(data) {
		err = eachJSONItem(data, visit)
		return all, err
	}
	err = eachYAML(breakLists(data, pieceSize), data, limit, visit)
	if errors.Is(err, errSyntax) { // A break inside a quoted string may be the cause. If not, the error must name the file's own line.
		all = nil
		err = eachYAML(bytes.NewReader(data), data, limit, visit)
	}
	return all, err
}

func decodeText(data []byte, limit Limit) ([]byte, error) {
	if len(data) > limit.bytes() {
		return nil, limit.passed()
	}
	return toUTF8(data)
}

// eachYAML parses stream, which is data with or without listBreaks.
func eachYAML(stream io.Reader, data []byte, limit Limit, visit func(Value) error) error {
	aliases := expansion{limit: limit, total: len(data), sizes: map[*yaml.Node]int{}}
	decoder := yaml.NewDecoder(stream)
	addedLines := 0
	for {
		var root yaml.Node
		if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("%w: %s%s", errSyntax, strings.TrimPrefix(err.Error(), "yaml: "), likelyCause(data))
		}
		if root.Content[0].Tag == pieceTag {
			addedLines += listBreakLines
		}
		moveUp(&root, addedLines)
		if _, err := aliases.measure(&root); err != nil {
			return err
		}
		if value := valueOf(root.Content[0]); !value.IsNull() {
			if err := visit(value); err != nil {
				return err
			}
		}
	}
}

// commonMistakes are what pasting and templates leave in a file, of which the parser's errors say little.
var commonMistakes = []struct{ pattern, cause string }{
	{"(?m)^```", "is a Markdown fence; drop it"},
	{`(?m)^ *\t+ *[^\s"{}\[\]]`, "is indented with a tab; use spaces"},
	{`(?m)(^ *|:)\x{a0}`, "has a no-break space; use a plain one"},
	{`(?m)^ *\{\{`, "is a template; render it first, as helm template does"},
	{`(?m)^\s*//`, "is a comment, which JSON doesn't have; drop it"},
}

func likelyCause(data []byte) string {
	for _, mistake := range commonMistakes {
		if at := regexp.MustCompile(mistake.pattern).FindIndex(data); at != nil {
			return fmt.Sprintf(" (line %d %s)", 1+bytes.Count(data[:at[1]], []byte("\n")), mistake.cause)
		}
	}
	return ""
}

// One returns the only document in data, or a null value if there is none.
func One(data []byte, limit Limit) (Value, error) {
	var only Value
	err := Each(data, limit, func(value Value) error {
		if !only.IsNull() {
			return value.Errorf("a second document starts here; keep one")
		}
		only = value
		return nil
	})
	return only, err
}

// expansion counts what a file would hold with its aliases written out, without writing them.
type expansion struct {
	limit Limit
	total int
	// sizes has the anchors that have been measured to their end.
	sizes map[*yaml.Node]int
}

func (e *expansion) measure(node *yaml.Node) (int, error) {
	if node.Kind == yaml.AliasNode {
		size, ended := e.sizes[node.Alias]
		if !ended {
			return 0, Value{node}.Errorf("an alias stands inside its own anchor")
		}
		e.total += size
		if e.total > e.limit.bytes() {
			return 0, Value{node}.Errorf("with its aliases expanded, %w", e.limit.passed())
		}
		return size, nil
	}
	const punctuation = 2
	size := len(node.Value) + punctuation
	for _, child := range node.Content {
		childSize, err := e.measure(child)
		if err != nil {
			return 0, err
		}
		size += childSize
	}
	if node.Anchor != "" {
		e.sizes[node] = size
	}
	return size, nil
}
