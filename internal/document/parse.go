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

// Each calls visit with every document in data that is not empty, in order.
func Each(data []byte, limit Limit, visit func(Value) error) error {
	if len(data) > limit.bytes() {
		return limit.passed()
	}
	data, err := toUTF8(data)
	if err != nil {
		return err
	}
	if isJSON(data) {
		return eachJSON(data, visit)
	}
	aliases := expansion{limit: limit, total: len(data), sizes: map[*yaml.Node]int{}}
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	for {
		var root yaml.Node
		if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("neither YAML nor JSON: %s%s", strings.TrimPrefix(err.Error(), "yaml: "), likelyCause(data))
		}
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
