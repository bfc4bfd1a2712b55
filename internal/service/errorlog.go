package service

import "github.com/sirupsen/logrus"

// ErrorLog keeps a retry loop from logging the same error at each turn. Use one for each loop.
type ErrorLog struct{ last string }

// Warn logs err, unless it is the error that the last call had. A nil err logs nothing, and ends the run.
func (l *ErrorLog) Warn(log logrus.FieldLogger, err error, message string) {
	if err == nil {
		l.last = ""
		return
	}
	if err.Error() != l.last {
		l.last = err.Error()
		log.WithError(err).Warn(message)
	}
}
