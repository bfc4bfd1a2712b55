package size

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParse(t *testing.T) {
	for want, spellings := range map[MiB][]string{
		4096: {"4Gi", " 4Gi\n", "4GiB", "4 Gi", "4\u00a0GiB", "4gi", "4GI", "4gib", "+4Gi", "4.Gi", "04Gi", "4096Mi", "4 096 Mi",
			"4,096.0Mi", "4,194,304Ki", "4294967296B"},
		3815: {"4G", "4GB", "4 GB", "4000M", "4000MB", "4000000k", "0.004T"},
		1536: {"1.5Gi", "1,5Gi", "1.500Gi"},
		512:  {".5Gi", "0,5Gi", "0,500Gi"},
		1:    {"1B", "1Ki", "0.000001Mi"},
		0:    {"0Mi"},
	} {
		for _, spelling := range spellings {
			got, err := Parse(spelling)
			require.NoError(t, err, spelling)
			require.Equal(t, want, got, spelling)
		}
	}
}

func TestParseSaysWhatToWrite(t *testing.T) {
	for text, hint := range map[string]string{
		"4096": "has no unit; write 4096Mi", "4": "4Gi", "4294967296": "4096Mi", "4096m": "4096Mi", "4g": "4Gi (binary) or 4G (decimal)",
		"4Gb": "4Gi", "1,500Mi": "1500Mi or 1.5Mi", "1,000": "1000Mi or 1Mi", "4Gigs": "unknown unit; write 4Gi",
		"": "like 4Gi", "Gi": "like 4Gi", "-4Gi": "like 4Gi", "1.2.3Gi": "like 4Gi", "0x10Mi": "like 4Gi", "1e3Mi": "like 4Gi",
		"4 4Gi": "like 4Gi",
		"8Ei":   "limit", strings.Repeat("9", 4000) + "Gi": "like 4Gi",
	} {
		_, err := Parse(text)
		require.ErrorContains(t, err, hint, text)
	}
}
