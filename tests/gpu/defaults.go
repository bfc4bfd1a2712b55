package main

import (
	"fmt"
	"strconv"
)

// defaultChecks are the ceilings that a tenant gets without naming a figure.
var defaultChecks = []probe{
	{name: "proportional", claim: "With compute: proportional, a client has its memory's part of the SMs.", run: proportional},
	{name: "defaults", claim: "The config's defaults reach a client, and a request's own values win.", run: defaultsApply},
}

// aQuarter checks that a share with a quarter of the memory has that part of the SMs, to within their rounding.
func (t *trial) aQuarter(keys ...string) (s *share, held bool, saw string) {
	memory := t.mpsd.gpu.Usable / 4
	s = t.book(memory, keys...)
	c, percent := t.connect(s.launch), int(100*memory/t.mpsd.gpu.Usable)
	exact := t.bare.SMs * percent / 100
	held = s.env[envCeiling] == strconv.Itoa(percent) && max(c.context.SMs-exact, exact-c.context.SMs) <= smPair
	return s, held, fmt.Sprintf("%s of %s gave %s%%, and %d of %d SMs; %s",
		memory, t.mpsd.gpu.Usable, s.env[envCeiling], c.context.SMs, t.bare.SMs, c.alsoInfers())
}

func proportional(t *trial) (bool, string) {
	_, held, saw := t.aQuarter("compute=proportional")
	return held, saw
}

func defaultsApply(t *trial) (bool, string) {
	t.reconfigure(trialConfig{Defaults: map[string]string{"compute": "proportional", "priority": "low"}})
	silent, held, saw := t.aQuarter()
	own := t.book(t.shareSize(), "compute=50", "priority=normal")
	sms := t.connect(own.launch).context.SMs
	return held && silent.env[envPriority] == "1" && own.env[envPriority] == "0" && sms > t.quarter(),
		fmt.Sprintf("%s, at priority %s; with its own 50%% and normal, %d SMs at priority %s",
			saw, silent.env[envPriority], sms, own.env[envPriority])
}
