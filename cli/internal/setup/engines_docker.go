package setup

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

const dockerConfig = "/etc/docker/daemon.json"

func planDocker(p *Plan) error {
	wrapper, err := p.host.engineProgram("dockerd", runtimeProgram)
	if err != nil {
		return err
	}
	file, before, err := p.host.readSettings(dockerConfig, parseJSON)
	if err != nil {
		return err
	}
	text := strings.TrimPrefix(file.text, byteOrderMark)
	if strings.TrimSpace(text) == "" {
		text = "{}\n"
	}
	path := key("runtimes").child(runtimeName).child("path")
	var current string
	_ = json.Unmarshal([]byte(before[path]), &current)
	if current != "" && p.host.exists(current) {
		return nil // It may be the operator's own choice, such as the wrapper over crun.
	}
	text = setJSON(text, []string{"runtimes", runtimeName, "path"}, quoted(wrapper), 1)
	after, err := parseJSON(text)
	lost := func(k key) bool { return k != path && before[k] != "null" }
	if err != nil || after[path] != quoted(wrapper) || slices.ContainsFunc(before.differences(after), lost) {
		return fmt.Errorf("found no place in %s for %s = %s; add it yourself", dockerConfig, path, quoted(wrapper))
	}
	// A reload stops no container.
	return p.write(dockerConfig, text, reloadCommand{"systemctl", "reload", "docker"})
}

// quoted is a string as JSON and TOML both read it.
func quoted(s string) string {
	data, _ := json.Marshal(s)
	return string(data)
}

// setJSON returns a valid JSON text with value at path, and its other bytes as they were. depth is for the indentation.
func setJSON(text string, path []string, value string, depth int) string {
	if len(path) == 0 {
		return value
	}
	decoder := json.NewDecoder(strings.NewReader(text))
	if first, _ := decoder.Token(); first != json.Delim('{') {
		return setJSON("{}", path, value, depth)
	}
	open := int(decoder.InputOffset())
	empty := !decoder.More()
	for decoder.More() {
		name, _ := decoder.Token()
		var inner json.RawMessage
		if err := decoder.Decode(&inner); err != nil {
			return text
		}
		if end := int(decoder.InputOffset()); name == path[0] {
			return text[:end-len(inner)] + setJSON(string(inner), path[1:], value, depth+1) + text[end:]
		}
	}
	newline, rest := "\n", text[open:]
	if strings.Contains(text, "\r\n") {
		newline = "\r\n"
	}
	for _, name := range slices.Backward(path[1:]) {
		value = "{" + quoted(name) + ": " + value + "}"
	}
	member := quoted(path[0]) + ": " + value
	if empty {
		outer := newline + strings.Repeat("  ", depth-1)
		return text[:open] + outer + "  " + member + outer + rest[strings.IndexByte(rest, '}'):]
	}
	// It goes first, set out like the member that was.
	return text[:open] + rest[:strings.IndexByte(rest, '"')] + member + "," + rest
}
