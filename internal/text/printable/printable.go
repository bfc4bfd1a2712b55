// Package printable encodes values for -o json and -o yaml. What it returns parses to the same value, and has
// nothing that a terminal would act on: controls and direction marks are written as escapes.
package printable

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	yamlnode "go.yaml.in/yaml/v3"
	"sigs.k8s.io/yaml"
)

// JSON encodes a value as indented JSON, with a newline at the end.
func JSON[T any](value T) ([]byte, error) {
	data, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return nil, err
	}
	return append(escape(data, jsonEscape), '\n'), nil
}

// YAML encodes a value as YAML, by its JSON tags.
func YAML[T any](value T) ([]byte, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	data, err = yaml.JSONToYAML(escape(data, yamlEscape)) // The YAML parser rejects raw controls.
	if err != nil || !bytes.ContainsFunc(data, needsEscape) {
		return data, err
	}
	// The encoder takes direction marks for printable. An escape means nothing outside double quotes, so those come first.
	var root yamlnode.Node
	if err := yamlnode.Unmarshal(data, &root); err != nil {
		return nil, err
	}
	quoteUnprintable(&root)
	var quoted bytes.Buffer
	encoder := yamlnode.NewEncoder(&quoted)
	encoder.SetIndent(2)
	encoder.CompactSeqIndent()
	if err := errors.Join(encoder.Encode(&root), encoder.Close()); err != nil {
		return nil, err
	}
	return escape(quoted.Bytes(), yamlEscape), nil
}

func quoteUnprintable(node *yamlnode.Node) {
	if strings.ContainsFunc(node.Value, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		node.Style = yamlnode.DoubleQuotedStyle
	}
	for _, child := range node.Content {
		quoteUnprintable(child)
	}
}

func needsEscape(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }

func escape(data []byte, spell func(rune) string) []byte {
	escaped := make([]byte, 0, len(data))
	for _, r := range string(data) {
		if needsEscape(r) {
			escaped = append(escaped, spell(r)...)
		} else {
			escaped = utf8.AppendRune(escaped, r)
		}
	}
	return escaped
}

func jsonEscape(r rune) string {
	if r <= 0xffff {
		return fmt.Sprintf(`\u%04x`, r)
	}
	high, low := utf16.EncodeRune(r)
	return fmt.Sprintf(`\u%04x\u%04x`, high, low)
}

func yamlEscape(r rune) string {
	if r <= 0xffff {
		return fmt.Sprintf(`\u%04x`, r)
	}
	return fmt.Sprintf(`\U%08x`, r)
}
