package document

import (
	"errors"
	"maps"
	"slices"
	"strings"

	"mpshare.dev/mpshare/internal/size"
	"mpshare.dev/mpshare/internal/spelling"
)

// Fields maps each key that a mapping may have to the function that reads its value. An error from
// one goes after the key and the value in a sentence, unless it comes from a nested Decode.
type Fields map[string]func(Value) error

// placedError already names its line and key.
type placedError struct{ error }

// Decode reads a mapping strictly: an unknown or repeated key is an error. A null is left out.
func (v Value) Decode(fields Fields) error {
	return v.DecodeEach(func(key, value Value) error {
		read, known := fields[key.Text()]
		if !known {
			nearest, _ := spelling.Nearest(key.Text(), slices.Sorted(maps.Keys(fields)))
			return placedError{key.Errorf("unknown key %s; the nearest is %s", key, nearest)}
		}
		if value.IsNull() {
			return nil
		}
		err := read(value)
		if _, placed := errors.AsType[placedError](err); err == nil || placed {
			return err
		}
		return placedError{key.Errorf("%s %s %w", key.Text(), value, err)}
	})
}

// DecodeEach reads a mapping whose keys are the user's own. A repeated key is an error.
func (v Value) DecodeEach(read func(key, value Value) error) error {
	if !v.IsNull() && !v.IsMapping() {
		return placedError{v.Errorf("found %s where lines of key: value belong", v)}
	}
	seen := map[string]bool{}
	for key := range v.written(false) {
		if seen[key.Text()] {
			return placedError{key.Errorf("key %s is there twice; keep one", key)}
		}
		seen[key.Text()] = true
	}
	for key, value := range v.Pairs() {
		if err := read(key, value); err != nil {
			return err
		}
	}
	return nil
}

// Text reads a scalar's text into target.
func Text[T ~string](target *T) func(Value) error {
	return func(v Value) error {
		if !v.IsScalar() {
			return errors.New("must be a single value")
		}
		*target = T(strings.TrimSpace(v.Text()))
		return nil
	}
}

// Size reads an amount of memory into target. Zero needs no unit.
func Size(target *size.MiB) func(Value) error {
	return func(v Value) (err error) {
		*target = 0
		if v.Text() != "0" {
			*target, err = size.Parse(v.Text())
		}
		return err
	}
}
