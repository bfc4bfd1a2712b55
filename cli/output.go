package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"

	"mpshare.dev/mpshare/internal/text"
)

// format is the value of an -o flag.
type format string

const (
	formatTable format = "table"
	formatJSON  format = "json"
	formatYAML  format = "yaml"
)

func (f *format) String() string { return string(*f) }
func (*format) Type() string     { return "format" }

func (f *format) Set(value string) error {
	*f = format(strings.ToLower(value))
	if !slices.Contains([]format{formatTable, formatJSON, formatYAML}, *f) {
		return fmt.Errorf("use %s, %s or %s", formatTable, formatJSON, formatYAML)
	}
	return nil
}

// formatFlag gives a command its -o flag.
func formatFlag(cmd *cobra.Command) *format {
	f := formatTable
	cmd.Flags().VarP(&f, "output", "o", "table, json or yaml")
	return &f
}

// printData writes a value as JSON or YAML.
func printData[T any](out io.Writer, f format, value T) error {
	data, err := json.MarshalIndent(value, "", "  ")
	data = append(escapeUnprintable(data, f), '\n')
	if err == nil && f == formatYAML {
		data, err = yaml.JSONToYAML(data)
	}
	if err != nil {
		return err
	}
	_, err = out.Write(data)
	return err
}

// escapeUnprintable adds to what JSON escapes: DEL, C1 controls and direction marks, which terminals act on and YAML rejects.
func escapeUnprintable(data []byte, f format) []byte {
	var escaped []byte
	for _, r := range string(data) {
		switch high, low := utf16.EncodeRune(r); {
		case r == '\n' || unicode.IsGraphic(r):
			escaped = utf8.AppendRune(escaped, r)
		case r <= 0xffff:
			escaped = fmt.Appendf(escaped, `\u%04x`, r)
		case f == formatYAML:
			escaped = fmt.Appendf(escaped, `\U%08x`, r)
		default:
			escaped = fmt.Appendf(escaped, `\u%04x\u%04x`, high, low)
		}
	}
	return escaped
}

// formatRows lines up rows in columns. A cell stays text, whoever wrote it.
func formatRows(rows [][]string) string {
	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = text.Clean(cell)
		}
		_, _ = fmt.Fprintln(table, strings.Join(row, "\t")) // A Builder takes every write.
	}
	_ = table.Flush()
	return out.String()
}
