package daemonset

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/sirupsen/logrus"

	"mpshare.dev/mpshare/internal/wait"
)

const (
	accountDir  = "/var/run/secrets/kubernetes.io/serviceaccount"
	callTimeout = 10 * time.Second
	// watchLength bounds how long a watch that has died in silence goes unnoticed.
	watchLength = 5 * time.Minute
	retryDelay  = 2 * time.Second
)

// cluster makes the few calls to Kubernetes that the chart needs, so that the CLI links no client-go.
type cluster struct {
	server, namespace, tokenFile string
	http                         *http.Client
}

// object has the fields that we read, of a node, config map, pod, list of pods or DaemonSet.
type object struct {
	Metadata struct {
		Namespace, Name string
		Labels          map[string]string
	}
	Data map[string]string
	Spec struct {
		NodeName string
		Selector struct{ MatchLabels map[string]string }
	}
	Status struct{ DesiredNumberScheduled int }
	Items  []object
}

// inCluster connects as the pod's service account.
func inCluster() (*cluster, error) {
	authority, errAuthority := os.ReadFile(filepath.Join(accountDir, "ca.crt"))
	namespace, errNamespace := os.ReadFile(filepath.Join(accountDir, "namespace"))
	if err := cmp.Or(errAuthority, errNamespace); err != nil {
		return nil, fmt.Errorf("this runs in a pod with a service account: %w", err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	return &cluster{
		server:    "https://" + net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")),
		namespace: string(namespace), tokenFile: filepath.Join(accountDir, "token"),
		http: &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}},
	}, nil
}

func (c *cluster) path(kind string) string { return "/api/v1/namespaces/" + c.namespace + "/" + kind }

// call hands a successful answer to read. An object that doesn't exist is fs.ErrNotExist.
func (c *cluster) call(ctx context.Context, method, path string, body []byte, read func(*json.Decoder) error) error {
	token, err := os.ReadFile(c.tokenFile) // kubelet renews it.
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, method, c.server+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Authorization", "Bearer "+string(token))
	req.Header.Set("Content-Type", "application/merge-patch+json")
	resp, err := c.http.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	switch resp.StatusCode {
	case http.StatusOK:
		return read(json.NewDecoder(resp.Body))
	case http.StatusNotFound:
		return fmt.Errorf("%s: %w", path, fs.ErrNotExist)
	}
	var failure struct{ Message string }
	_ = json.NewDecoder(resp.Body).Decode(&failure) // The status is enough without it.
	return fmt.Errorf("the API server answered %s: %s", resp.Status, failure.Message)
}

func (c *cluster) get(ctx context.Context, path string) (found object, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err = c.call(ctx, http.MethodGet, path, nil, func(d *json.Decoder) error { return d.Decode(&found) })
	return found, err
}

// set writes one key of a config map, and leaves the others alone.
func (c *cluster) set(ctx context.Context, configMap, key, value string) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	patch, err := json.Marshal(map[string]map[string]string{"data": {key: value}})
	if err != nil {
		return err
	}
	return c.call(ctx, http.MethodPatch, c.path("configmaps/"+configMap), patch, func(*json.Decoder) error { return nil })
}

// watch calls seen with one object of a collection as it is, and after each change, until ctx ends.
func (c *cluster) watch(ctx context.Context, log logrus.FieldLogger, collection, name string, seen func(object)) {
	query := url.Values{
		"watch": {"true"}, "fieldSelector": {"metadata.name=" + name},
		"timeoutSeconds": {strconv.Itoa(int(watchLength.Seconds()))},
		// Start from the server's cache. On an older etcd, asking for the very latest times out while nothing changes.
		"resourceVersion": {"0"},
	}
	problems := problemLog{log: log, what: "can't watch " + collection + "/" + name}
	for {
		once, cancel := context.WithTimeout(ctx, watchLength+callTimeout)
		err := c.call(once, http.MethodGet, collection+"?"+query.Encode(), nil, func(d *json.Decoder) error { return readEvents(d, seen) })
		cancel()
		if ctx.Err() != nil {
			return
		}
		problems.note(err)
		wait.Sleep(ctx, retryDelay)
	}
}

func readEvents(events *json.Decoder, seen func(object)) error {
	for {
		var event struct {
			Type   string
			Object json.RawMessage
		}
		if err := events.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		switch event.Type {
		case "ERROR":
			return fmt.Errorf("the API server ended the watch: %s", event.Object)
		case "ADDED", "MODIFIED":
			var changed object
			if err := json.Unmarshal(event.Object, &changed); err != nil {
				return err
			}
			seen(changed)
		}
	}
}

// problemLog logs a failure once, however often the step is tried.
type problemLog struct {
	log        logrus.FieldLogger
	what, last string
}

func (p *problemLog) note(err error) {
	if err == nil {
		p.last = ""
	} else if err.Error() != p.last {
		p.last = err.Error()
		p.log.WithError(err).Warn(p.what)
	}
}
