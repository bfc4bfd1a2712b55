package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"mpshare.dev/mpshare/internal/text"
	"mpshare.dev/mpshare/internal/text/printable"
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
	encode := printable.JSON[T]
	if f == formatYAML {
		encode = printable.YAML[T]
	}
	data, err := encode(value)
	if err != nil {
		return err
	}
	_, err = out.Write(data)
	return err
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
