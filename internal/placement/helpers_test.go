package placement

import (
	"fmt"
	"strings"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/booking"
	"mpshare.dev/mpshare/internal/config"
	"mpshare.dev/mpshare/internal/configfile"
	"mpshare.dev/mpshare/internal/node"
	"mpshare.dev/mpshare/internal/nodefile"
	"mpshare.dev/mpshare/internal/refusal"
	"mpshare.dev/mpshare/internal/request"
	"mpshare.dev/mpshare/internal/size"
)

func loadNode(t require.TestingT, name string) node.Node {
	n, err := nodefile.Load("../../tests/nodes/" + name + ".yaml")
	require.NoError(t, err)
	return n
}

func parseConfig(t require.TestingT, text string) config.Config {
	cfg, err := configfile.Parse([]byte(text))
	require.NoError(t, err)
	return cfg
}

// askFor reads annotations written as "app.memory=4Gi app.gpus=2".
func askFor(t require.TestingT, keys string) Ask {
	annotations := map[string]string{}
	for pair := range strings.FieldsSeq(keys) {
		key, value, _ := strings.Cut(pair, "=")
		annotations[request.Prefix+key] = value
	}
	pod, err := request.ParsePod(annotations)
	require.NoError(t, err)
	return Ask{Pod: pod, Namespace: "team", Capped: true, Container: "app"}
}

// migNode is eight H100s, each cut in seven.
func migNode() node.Node {
	n := node.Node{Driver: "580.126.09"}
	for i := range 56 {
		n.GPUs = append(n.GPUs, node.GPU{
			UUID: fmt.Sprint("MIG-", i), Parent: fmt.Sprint("GPU-", i/7), Model: "H100 MIG 1g.10gb", Memory: size.MiB(9984), SMs: 16,
		})
	}
	return n
}

// indexes returns each share's GPUs by their places on the node.
func indexes(gpus []booking.GPU, shares []booking.Share) [][]int {
	all := make([][]int, len(shares))
	for i, share := range shares {
		for _, uuid := range share.UUIDs() {
			for _, gpu := range gpus {
				if gpu.UUID == uuid {
					all[i] = append(all[i], gpu.Index)
				}
			}
		}
	}
	return all
}

func reasonOf(err error) refusal.Reason {
	if err == nil {
		return ""
	}
	return refusal.From(err).Reason
}
