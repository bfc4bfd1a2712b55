package daemonset

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOperatorNeed(t *testing.T) {
	const validator, plugin = deployLabelPrefix + "operator-validator", deployLabelPrefix + "device-plugin"
	waiting, evicting := need{drainFor: forUpgrade}, need{drainFor: forUpgrade, evicting: true}
	for state, want := range map[string]need{
		"": {}, "upgrade-required": {}, "uncordon-required": {}, "upgrade-done": {},
		"cordon-required": waiting, "wait-for-jobs-required": waiting, "validation-required": waiting,
		"upgrade-failed":            {drainFor: forUpgrade, failed: true},
		"node-maintenance-required": waiting, "post-maintenance-required": waiting,
		"pod-deletion-required": evicting, "drain-required": evicting, "pod-restart-required": evicting,
	} {
		require.Equal(t, want, operatorNeed(map[string]string{upgradeStateLabel: state, validator: "true"}), state)
	}

	for _, tc := range []struct {
		name   string
		labels map[string]string
		want   need
	}{
		{"no Operator", nil, need{}},
		{"the device plugin is turned off", map[string]string{plugin: "false"}, need{}},
		{"the driver manager works alone", map[string]string{plugin: "false", validator: "paused-for-driver-upgrade"}, evicting},
		{"it keeps another value in front", map[string]string{plugin: "custom_paused-for-driver-upgrade"}, evicting},
		{"the driver's pod restarts outside an upgrade",
			map[string]string{upgradeStateLabel: "upgrade-done", validator: "paused-for-driver-upgrade"}, evicting},
		{"the MIG manager evicts no workload", map[string]string{plugin: "paused-for-mig-change"}, need{drainFor: forChange}},
		{"another label with that value", map[string]string{"example.com/state": "paused-for-driver-upgrade"}, need{}},
	} {
		t.Run(tc.name, func(t *testing.T) { require.Equal(t, tc.want, operatorNeed(tc.labels)) })
	}
}
