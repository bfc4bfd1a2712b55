package hook

import (
	"encoding/json"
	"fmt"
	"os"
)

const (
	// specFile is the spec's name in a bundle.
	specFile = "config.json"
	theSpec  = "the container's spec"
)

// decode returns all that it could read beside an error about one field's type. what names the text in errors.
func decode[T any](text []byte, what string) (value T, err error) {
	if err := json.Unmarshal(text, &value); err != nil {
		return value, fmt.Errorf("read %s: %w", what, err)
	}
	return value, nil
}

func decodeFile[T any](path, what string) (value T, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return value, fmt.Errorf("read %s: %w", what, err)
	}
	return decode[T](text, what)
}
