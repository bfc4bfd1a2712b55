package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// The cluster has no kube-proxy or DNS. Pods still reach the API with their in-cluster
// config, as it listens on the first service address. Webhooks are registered by URL, or with --route-webhooks.
const (
	nodeIP       = "10.87.0.1"
	apiIP        = "10.96.0.1"
	serviceRange = "10.96.0.0/24"

	kubeDir      = "/etc/kubernetes"
	kubeconfig   = kubeDir + "/admin.conf"
	accountKey   = kubeDir + "/sa.key"
	featureGates = "--feature-gates=DRAConsumableCapacity=true"
)

func (o *options) startKubernetes() error {
	token := rand.Text()
	setenv("KUBECONFIG", kubeconfig)
	setenv("KUBECACHEDIR", workDir+"/kubectl")
	for _, name := range []string{"HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"} {
		setenv(name, workDir+"/helm")
	}
	component := func(name string, args ...string) func() error {
		return daemon{name: name, args: append(args, featureGates, "--kubeconfig="+kubeconfig)}.start
	}
	return inOrder(
		command("busybox", "ip", "addr", "add", nodeIP+"/32", "dev", "lo"),
		command("busybox", "ip", "addr", "add", apiIP+"/32", "dev", "lo"),
		maskSysctls,
		writeAccountKey,
		func() error { return writeFile(kubeDir+"/tokens.csv", token+",admin,admin,system:masters\n") },
		render("kubeconfig.yaml", kubeconfig, map[string]string{"Server": apiIP, "Token": token}),
		render("kubelet.yaml", kubeDir+"/kubelet.yaml", nil),
		render("admission.yaml", kubeDir+"/admission.yaml", map[string]string{"Layout": o.layout}),

		daemon{name: "etcd", args: []string{"--data-dir=/var/lib/etcd"}}.start,
		daemon{name: "kube-apiserver", args: []string{
			featureGates, "--etcd-servers=http://127.0.0.1:2379", "--cert-dir=" + kubeDir,
			"--advertise-address=" + nodeIP, "--secure-port=443", "--service-cluster-ip-range=" + serviceRange,
			"--token-auth-file=" + kubeDir + "/tokens.csv", "--authorization-mode=RBAC", "--allow-privileged",
			"--service-account-issuer=" + hostname, "--service-account-key-file=" + accountKey,
			"--service-account-signing-key-file=" + accountKey, "--kubelet-preferred-address-types=InternalIP",
			"--admission-control-config-file=" + kubeDir + "/admission.yaml", fmt.Sprint("--enable-aggregator-routing=", o.routeWebhooks),
		}}.start,
		await(command("kubectl", "get", "--raw=/readyz"), "etcd", "kube-apiserver"),

		component("kube-controller-manager", "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=200",
			"--resource-quota-sync-period=3h", // A recount forgets the pods that are being admitted at that moment.
			"--service-account-private-key-file="+accountKey, "--root-ca-file="+kubeDir+"/apiserver.crt"),
		// A newer scheduler has to act as the API server's version.
		component("kube-scheduler", "--leader-elect=false", "--secure-port=0", "--emulated-version=1.34"),
		component("kubelet", "--config="+kubeDir+"/kubelet.yaml", "--node-ip="+nodeIP),
		await(command("kubectl", "wait", "--for=condition=Ready", "node/"+hostname, "--timeout=5s"), "kubelet"),
		await(command("kubectl", "get", "serviceaccount/default", "configmap/kube-root-ca.crt"), "kube-controller-manager"),
	)
}

// maskSysctls shows kubelet the machine-wide values that it wants, in plain files.
// It is forbidden to write them (protectKernelDefaults), so the host's kernel stays as it is.
func maskSysctls() error {
	for name, value := range map[string]string{
		"vm/overcommit_memory": "1", "vm/panic_on_oom": "0", "kernel/panic": "10", "kernel/panic_on_oops": "1",
		"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
	} {
		mask := filepath.Join(workDir, "sysctl", name)
		if err := writeFile(mask, value+"\n"); err != nil {
			return err
		}
		if err := unix.Mount(mask, "/proc/sys/"+name, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("mask %s: %w", name, err)
		}
	}
	return nil
}

// writeAccountKey makes the key that signs service accounts' tokens.
func writeAccountKey() error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	der, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return err
	}
	return writeFile(accountKey, string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})))
}
