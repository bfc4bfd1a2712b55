package size

import (
	"errors"
	"fmt"
	"math/big"
	"strings"
	"unicode"
)

// maxDigits keeps the arithmetic, and the hints that repeat a number, small.
const maxDigits = 64

var errNotANumber = errors.New("is not a number")

// commaError is a number that one country reads as 1500 and another as 1.5.
type commaError struct{ thousands, decimal, unit string }

func (e *commaError) Error() string {
	return fmt.Sprintf("has a comma that could mark thousands or decimals; write %s%s or %s%s",
		e.thousands, e.unit, e.decimal, e.unit)
}

// Number reads, exactly, a decimal number as people write it: 0.25, .25, 0,25, 1 500 or 1,500.5.
// Its errors, like Parse's, go after the quoted text in a sentence.
func Number(text string) (*big.Rat, error) {
	text = strings.TrimPrefix(strings.TrimSpace(text), "+")
	if len(text) > maxDigits {
		return nil, fmt.Errorf("has more than %d digits", maxDigits)
	}
	if strings.HasPrefix(text, "-") {
		return nil, errors.New("is negative")
	}
	whole, decimals := text, ""
	if i := strings.LastIndexAny(text, ".,"); i >= 0 && strings.IndexByte(text, text[i]) == i {
		whole, decimals = text[:i], text[i+1:]
		if text[i] == ',' && len(decimals) == 3 && isDigits(decimals) && leadsThousands(whole) {
			return nil, &commaError{
				thousands: whole + decimals,
				decimal:   strings.TrimSuffix(strings.TrimRight(whole+"."+decimals, "0"), "."),
			}
		}
	}
	if !isDigits(ungroup(whole) + decimals) {
		return nil, errNotANumber
	}
	number, _ := new(big.Rat).SetString(ungroup(whole) + "." + decimals)
	return number, nil
}

// ungroup drops the marks between thousands, if they stand where such marks do.
func ungroup(whole string) string {
	i := strings.IndexFunc(whole, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(",._'’", r) })
	if i < 0 || !leadsThousands(whole[:i]) {
		return whole
	}
	groups := strings.Split(whole, string([]rune(whole[i:])[0]))
	for _, group := range groups[1:] {
		if len(group) != 3 {
			return whole
		}
	}
	return strings.Join(groups, "")
}

func leadsThousands(text string) bool { return isDigits(text) && len(text) <= 3 && text[0] != '0' }

func isDigits(text string) bool { return text != "" && strings.Trim(text, "0123456789") == "" }

// Decimal spells a number for a hint, with no more than three decimals.
func Decimal(number *big.Rat) string {
	return strings.TrimSuffix(strings.TrimRight(number.FloatString(3), "0"), ".")
}
