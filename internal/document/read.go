// Package document reads YAML and JSON files as people save them: with a byte order mark, in
// UTF-16, with CRLF, with empty documents. It bounds their size, aliases expanded, and keeps each
// value's text and line, so that callers can say what is wrong and where.
package document

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limit is the most that a file may hold, in MiB.
type Limit int

func (l Limit) bytes() int { return int(l) << 20 }

func (l Limit) passed() error { return fmt.Errorf("larger than the limit of %d MiB", l) }

// ReadFile reads a file, but not past the limit. Its errors name the file.
func ReadFile(path string, limit Limit) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if info, err := file.Stat(); err == nil && info.Size() > int64(limit.bytes()) {
		return nil, fmt.Errorf("%s: %w", path, limit.passed())
	}
	data, err := Read(file, limit)
	if _, named := errors.AsType[*os.PathError](err); err != nil && !named {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return data, err
}

// Read reads a stream, but not past the limit.
func Read(r io.Reader, limit Limit) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, int64(limit.bytes())+1))
	if len(data) > limit.bytes() {
		return nil, limit.passed()
	}
	return data, err
}

// toUTF8 undoes what editors and PowerShell do to a file.
func toUTF8(data []byte) ([]byte, error) {
	const bom = "\uFEFF"
	decoder := unicode.UTF8.NewDecoder()
	// With no mark, UTF-16 shows by the zero half of its first character.
	if len(data) >= 2 && data[0] != 0 && data[1] == 0 {
		decoder = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM).NewDecoder()
	} else if len(data) >= 2 && data[0] == 0 && data[1] != 0 {
		decoder = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM).NewDecoder()
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(decoder), data)
	if err != nil {
		return nil, fmt.Errorf("neither UTF-8 nor UTF-16: %w", err)
	}
	// Files that were joined with cat have a mark in the middle.
	return bytes.ReplaceAll(bytes.TrimLeft(data, bom), []byte("\n"+bom), []byte("\n")), nil
}
