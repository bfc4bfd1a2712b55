package setup

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var enableAB = setting{`a."b.c"`, "on", "true"}

var tomlCases = []struct{ name, text, want string }{
	{"a value is replaced in place", "[a.'b.c']\n  on  = false # why\n", "[a.'b.c']\n  on  = true # why\n"},
	{"a right value is left", "a.\"b.c\".on=true", "a.\"b.c\".on=true"},
	{"a key joins its table, indented alike", "[a.\"b.c\"] # x\n\tz = 1\n[d]\n", "[a.\"b.c\"] # x\n\ton = true\n\tz = 1\n[d]\n"},
	{"a header ends the file", `[a."b.c"]`, "[a.\"b.c\"]\non = true\n"},
	{"a new table goes last", "[a]\nz = 1", "[a]\nz = 1\n\n[a.\"b.c\"]\non = true\n"},
	{"a table follows its own subtable", "[a.\"b.c\".d]\n", "[a.\"b.c\".d]\n\n[a.\"b.c\"]\non = true\n"},
	{"CRLF stays and a mark goes", "\uFEFFz = 1\r\n", "z = 1\r\n\r\n[a.\"b.c\"]\r\non = true\r\n"},
	{"dotted keys get a sibling", "[a]\n'b.c'.z = 1\n", "[a]\n\"b.c\".on = true\n'b.c'.z = 1\n"},
	{"an inline value is replaced", "a = {'b.c' = {on = false}}\n", "a = {'b.c' = {on = true}}\n"},
	{"an inline table gains a key", "[a]\n'b.c' = { z = 1 }\n", "[a]\n'b.c' = { on = true, z = 1 }\n"},
	{"an empty inline table gains one", "[a]\n'b.c' = {}\n", "[a]\n'b.c' = { on = true }\n"},
	{"a quoted boolean is mended", "[a.'b.c']\non = \"false\"\n", "[a.'b.c']\non = true\n"},
	{
		"comments and strings only look like settings",
		"# [a.\"b.c\"]\nz = '''\n[a.\"b.c\"]\non = false\n'''\n",
		"# [a.\"b.c\"]\nz = '''\n[a.\"b.c\"]\non = false\n'''\n\n[a.\"b.c\"]\non = true\n",
	},
}

func TestSetTOMLChangesOnlyTheSetting(t *testing.T) {
	for _, tc := range tomlCases {
		t.Run(tc.name, func(t *testing.T) {
			got, err := setTOML(tc.text, enableAB)
			require.NoError(t, err)
			require.Equal(t, tc.want, got)
		})
	}
}

func TestSetTOMLRefusesWhatItCannotEdit(t *testing.T) {
	for text, want := range map[string]string{
		"a = 1\n":            `found no place for a."b.c".on = true`,
		"z = 1\nz = = 2\n":   "line 2",
		"\xff\xfez\x00=\x00": "not UTF-8",
	} {
		_, err := setTOML(text, enableAB)
		require.ErrorContains(t, err, want)
	}
}

func FuzzSetTOML(f *testing.F) {
	for _, tc := range tomlCases {
		f.Add(tc.text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		once, err := setTOML(text, enableAB)
		if err != nil {
			return
		}
		twice, err := setTOML(once, enableAB)
		require.NoError(t, err)
		require.Equal(t, once, twice)
		if before, _ := parseTOML(text); before[enableAB.key()] == "" {
			require.Equal(t, strings.Count(text, "#"), strings.Count(once, "#"), "comments stay")
		}
	})
}
