package harness

// DoctorReport is what `mpshare doctor -o json` prints.
type DoctorReport struct {
	OK     bool `json:"ok"`
	Checks []struct {
		Name     string          `json:"name"`
		Result   string          `json:"result"`
		Summary  string          `json:"summary"`
		Findings []DoctorFinding `json:"findings"`
	} `json:"checks"`
}

// DoctorFinding is one problem in a DoctorReport.
type DoctorFinding struct {
	Code     string `json:"code"`
	Severity string `json:"severity"`
	Cause    string `json:"cause"`
	Remedy   string `json:"remedy"`
}
