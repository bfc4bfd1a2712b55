package service

import (
	"errors"
	"strings"
	"testing"

	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/require"
)

func TestLongFlagsTakeOneDashOrTwo(t *testing.T) {
	given := "node -config a -metrics-address= --socket=b -o json --o=yaml -5s -- -state-dir"
	want := "node --config a --metrics-address= --socket=b -o json -o=yaml -5s -- -state-dir"
	require.Equal(t, strings.Fields(want), normalizeDashes(strings.Fields(given)))
}

func TestErrorLogLogsEachRunOfAnErrorOnce(t *testing.T) {
	log, logged := test.NewNullLogger()
	var errs ErrorLog
	for _, err := range []error{errors.New("a"), errors.New("a"), errors.New("b"), nil, errors.New("b")} {
		errs.Warn(log, err, "failed")
	}
	var causes []string
	for _, entry := range logged.AllEntries() {
		causes = append(causes, entry.Data["error"].(error).Error())
	}
	require.Equal(t, []string{"a", "b", "b"}, causes)
}
