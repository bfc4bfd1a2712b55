package size

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"strings"
	"unicode"
)

// Max is the largest amount that Parse returns. Sums of many such amounts can't overflow.
const Max MiB = 1 << 40

const bytesInMiB = 1 << 20

// prefixes are those of units, each a thousand or 1024 times the last.
const prefixes = "KMGTPE"

var errNotASize = errors.New("is not an amount of memory; write one like 4Gi or 3000M")

// Parse reads an amount with its unit, and rounds it up to a MiB. As in Kubernetes, Gi is binary
// and G decimal. A spelling with two meanings is an error that shows the spelling to use. Errors
// go after the quoted text in a sentence: "4096" has no unit; write 4096Mi.
func Parse(text string) (MiB, error) {
	text = strings.TrimSpace(text)
	digits := strings.TrimRightFunc(text, unicode.IsLetter)
	unit := text[len(digits):]
	number, err := Number(digits)
	if comma, ok := errors.AsType[*commaError](err); ok {
		comma.unit = "Mi"
		if _, err := bytesIn(unit, ""); err == nil {
			comma.unit = unit
		}
		return 0, comma
	}
	if err != nil {
		return 0, errNotASize
	}
	if unit == "" {
		return 0, fmt.Errorf("has no unit; write %s", withLikelyUnit(number))
	}
	bytes, err := bytesIn(unit, Decimal(number))
	if err != nil {
		return 0, err
	}
	amount := roundUp(number.Mul(number, new(big.Rat).SetInt64(bytes)))
	if amount.Cmp(big.NewInt(int64(Max))) > 0 {
		return 0, fmt.Errorf("is more than the limit of %s", Max)
	}
	return MiB(amount.Int64()), nil
}

// bytesIn returns the size of a unit. The number is for the hint.
func bytesIn(unit, number string) (int64, error) {
	upper := strings.ToUpper(unit)
	if upper == "" {
		return 0, errNotASize
	}
	if unit == "B" {
		return 1, nil
	}
	prefix, rest := upper[:1], upper[1:]
	power := strings.Index(prefixes, prefix) + 1
	switch {
	case power == 0 || (rest != "" && rest != "B" && rest != "I" && rest != "IB"):
		return 0, fmt.Errorf("has an unknown unit; write %sGi or %sMi", number, number)
	case rest == "I" || rest == "IB":
		return 1 << (10 * power), nil
	case unit != upper && unit != "k" && unit != "kB":
		// Kubernetes reads m as a thousandth, and Docker reads m, g and gb as binary.
		return 0, fmt.Errorf("has a unit that tools read differently; write %s%si (binary) or %s%s (decimal)",
			number, prefix, number, prefix)
	}
	return int64(math.Pow10(3 * power)), nil // Even 1e18 is exact as a float.
}

// withLikelyUnit guesses from a bare number's size whether it counts GiB, MiB or bytes.
func withLikelyUnit(number *big.Rat) string {
	switch {
	case number.Cmp(big.NewRat(100, 1)) < 0:
		return Decimal(number) + "Gi or " + Decimal(number) + "Mi"
	case number.Cmp(big.NewRat(bytesInMiB, 1)) < 0:
		return Decimal(number) + "Mi"
	}
	return roundUp(number).String() + "Mi if it counts bytes"
}

// roundUp turns bytes into MiB.
func roundUp(bytes *big.Rat) *big.Int {
	divisor := new(big.Int).Mul(bytes.Denom(), big.NewInt(bytesInMiB))
	amount, rest := new(big.Int).QuoRem(bytes.Num(), divisor, new(big.Int))
	return amount.Add(amount, big.NewInt(int64(rest.Sign())))
}
