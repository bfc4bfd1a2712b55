package mps

import (
	"strconv"
	"strings"

	"mpshare.dev/mpshare/tests/simulator/internal/wire"
)

// maySetDefaults wants the privileged socket from driver 550 on. Being root is not enough.
func (c *command) maySetDefaults() bool {
	if c.privileged || !c.since550() {
		return true
	}
	c.replyf("Insufficient privileges for UID %d. "+
		"Control deamon settings can only be modified by the user started it or by the root user.", c.UID)
	return false
}

// findOwnServer returns the server that the first argument names, if the caller may change it.
func (c *command) findOwnServer() *server {
	if s := c.findReady(0); s != nil && c.mayActFor(s.uid, "change settings for another user's server") {
		return s
	}
	return nil
}

func (c *command) getDefaultPercentage() { c.replyf("%.1f", c.defaults.Percentage) }

func (c *command) setDefaultPercentage() {
	if c.maySetDefaults() {
		c.storePercentage(&c.defaults, c.args.At(0))
	}
}

func (c *command) getPercentage() {
	if s := c.findReady(0); s != nil {
		c.replyf("%.1f", s.limits.Percentage)
	}
}

func (c *command) setPercentage() {
	if s := c.findOwnServer(); s != nil {
		c.storePercentage(&s.limits, c.args.At(1))
	}
}

func (c *command) storePercentage(limits *wire.Limits, text string) {
	if percentage, _ := strconv.ParseFloat(text, 64); percentage > 0 && percentage <= 100 {
		limits.Percentage = percentage
	} else {
		c.log.printf("Invalid percentage, expected between (0.0, 100.0]")
	}
	c.replyf("%.1f", limits.Percentage)
}

func (c *command) getDefaultMemory() { c.replyMemory(c.defaults.MiB[c.args.At(0)]) }

func (c *command) setDefaultMemory() {
	if c.maySetDefaults() {
		storeMemory(c.defaults, c.args.At(0), c.args.At(1))
	}
}

func (c *command) getMemory() {
	if s := c.findReady(0); s != nil {
		c.replyMemory(s.limits.MiB[c.args.At(1)])
	}
}

func (c *command) setMemory() {
	if s := c.findOwnServer(); s != nil {
		storeMemory(s.limits, c.args.At(1), c.args.At(2))
	}
}

func (c *command) replyMemory(mib int) {
	switch {
	case mib == 0:
		c.log.printf("No default pinned memory limit set for the device!")
	case mib >= 1024:
		c.replyf("%dG", mib/1024)
	default:
		c.replyf("%dM", mib)
	}
}

func storeMemory(limits wire.Limits, device, text string) {
	mib, err := strconv.Atoi(strings.TrimRight(text, "MGB"))
	if err != nil || mib <= 0 {
		return
	}
	if strings.Contains(text, "G") {
		mib *= 1024
	}
	limits.MiB[device] = mib
}

func (c *command) getPriority() { c.replyf("%d", c.priority) }

func (c *command) setPriority() {
	switch {
	case !c.maySetDefaults():
	case c.number(0) > 1:
		c.replyf("Invalid priority value - must be 0 or 1!")
	default:
		c.priority = c.number(0)
	}
}
