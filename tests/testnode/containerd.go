package main

import (
	"net"
	"os"
	"strings"

	"mpshare.dev/mpshare/tests/harness/images"
)

const (
	containerdSocket = "/run/containerd/containerd.sock"
	imageArchive     = workDir + "/images.tar"
	productImage     = "dist/mpshare-image.tar"
	productName      = "localhost/mpshare:dev"
)

func (o *options) startContainerd() error {
	config := "containerd.toml"
	if strings.HasPrefix(o.containerd, "1.") {
		config = "containerd-1.7.toml"
	}
	setenv("CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS", "1")
	steps := []func() error{
		render(config, "/etc/containerd/config.toml", map[string]string{"Tools": o.path(".tools/bin")}),
		func() error {
			return copyFile(o.path("configs/containerd/mpshare.toml"), "/etc/containerd/conf.d/mpshare.toml")
		},
		render("cni.conflist", "/etc/cni/net.d/10-testnode.conflist", nil),
		render("crictl.yaml", "/etc/crictl.yaml", nil),
		func() error { return os.MkdirAll("/run/cdi", 0o755) },
		daemon{name: "containerd"}.start,
		func() error { return images.Write(imageArchive, o.root) },
		await(listening(containerdSocket), "containerd"),
		command("ctr", "--namespace", "k8s.io", "images", "import", "--local", imageArchive),
	}
	inspect := append([]string{"inspecti"}, images.Names()...)
	if o.bare {
		steps = append(steps, command("ctr", "--namespace", "k8s.io", "images", "import", "--local",
			"--index-name", productName, o.path(productImage)))
		inspect = append(inspect, productName)
	}
	// CRI learns of an image a moment after containerd has it.
	return inOrder(append(steps, await(command("crictl", inspect...), "containerd"))...)
}

func listening(socket string) func() error {
	return func() error {
		conn, err := net.Dial("unix", socket)
		if err != nil {
			return err
		}
		return conn.Close()
	}
}
