package setup

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"
)

const byteOrderMark = "\uFEFF"

// key is the path to a value, as TOML spells it: plugins."io.containerd.nri.v1.nri".disable.
type key string

var bareName = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

func (k key) child(name string) key {
	if !bareName.MatchString(name) {
		name = strconv.Quote(name)
	}
	if k == "" {
		return key(name)
	}
	return k + "." + key(name)
}

// below returns the rest of a key that is within a table.
func (k key) below(table key) (string, bool) {
	if table == "" {
		return string(k), true
	}
	return strings.CutPrefix(string(k), string(table)+".")
}

// settings are all that a file means: each value as JSON, by its key. An empty table is {}.
type settings map[key]string

const emptyTable = "{}"

func parseTOML(text string) (settings, error) {
	if strings.ContainsRune(text, 0) {
		return nil, errors.New("it is not UTF-8; save it as that")
	}
	var tree map[string]any
	err := toml.Unmarshal([]byte(strings.TrimPrefix(text, byteOrderMark)), &tree)
	if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := bad.Position()
		err = fmt.Errorf("line %d: %w", line, err)
	}
	return flatten(settings{}, "", tree), err
}

func parseJSON(text string) (settings, error) {
	var tree map[string]any
	err := json.Unmarshal([]byte(strings.TrimPrefix(text, byteOrderMark)), &tree)
	return flatten(settings{}, "", tree), err
}

func flatten(into settings, table key, tree map[string]any) settings {
	for name, value := range tree {
		if inner, ok := value.(map[string]any); ok && len(inner) > 0 {
			flatten(into, table.child(name), inner)
		} else if data, err := json.Marshal(value); err == nil {
			into[table.child(name)] = string(data)
		} else {
			into[table.child(name)] = fmt.Sprint(value) // JSON has no inf or nan.
		}
	}
	return into
}

// differences returns the keys whose values differ, once each. An empty table is as good as none.
func (s settings) differences(other settings) (keys []key) {
	for k, value := range s {
		if other[k] != value && value != emptyTable {
			keys = append(keys, k)
		}
	}
	for k, value := range other {
		if (s[k] == "" || s[k] == emptyTable) && value != emptyTable {
			keys = append(keys, k)
		}
	}
	return keys
}

// has reports whether the file has this table.
func (s settings) has(table key) bool {
	for k := range s {
		if _, ok := k.below(table); ok || k == table {
			return true
		}
	}
	return false
}

// list returns a list of strings, or nothing if the value is something else.
func (s settings) list(k key) (items []string) {
	_ = json.Unmarshal([]byte(s[k]), &items)
	return items
}
