// Command baseline is an NRI plugin that gives one namespace's containers the edits in a file, and does nothing else.
package main

import (
	"context"
	"flag"
	"log"
	"os"

	nri "github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"google.golang.org/protobuf/proto"
)

type plugin struct {
	edits     *nri.ContainerAdjustment
	namespace string
}

func (p plugin) CreateContainer(
	_ context.Context, pod *nri.PodSandbox, _ *nri.Container,
) (*nri.ContainerAdjustment, []*nri.ContainerUpdate, error) {
	if pod.GetNamespace() != p.namespace {
		return nil, nil, nil
	}
	return p.edits, nil, nil
}

func main() {
	file := flag.String("edits", "", "a file with the ContainerAdjustment to return")
	namespace := flag.String("namespace", "", "the namespace whose pods get it")
	flag.Parse()
	log.Fatal(run(*file, *namespace))
}

func run(file, namespace string) error {
	p := plugin{new(nri.ContainerAdjustment), namespace}
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	if err := proto.Unmarshal(data, p.edits); err != nil {
		return err
	}
	connection, err := stub.New(p, stub.WithPluginName("baseline"), stub.WithPluginIdx("50"))
	if err != nil {
		return err
	}
	return connection.Run(context.Background())
}
