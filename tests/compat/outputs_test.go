//go:build compat

package compat

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"mpshare.dev/mpshare/internal/api"
)

func TestALostFieldLabelOrRouteIsNoticed(t *testing.T) {
	require.Equal(t, []string{"status.gpus[].index: float64", "status.gpus[].uuid", "status.gpus[].uuid: string"}, missing(
		fieldsOf(t, "status", `{"ready": true, "gpus": [{"index": 0}, {"uuid": "a"}]}`),
		fieldsOf(t, "status", `{"ready": true, "added": 1, "gpus": [{"index": "0", "id": "a"}]}`)))

	require.Equal(t, []string{"metric a{pod}", "metric b counter"}, missing(
		metricsOf("# TYPE a gauge\na{gpu=\"x,y=z\",pod=\"p\"} 1\n# TYPE b counter\nb 2\n"),
		metricsOf("# TYPE a gauge\na{gpu=\"1\",name=\"p\"} 1\n# TYPE b gauge\nb 2\n")))

	paths := []string{"/kept", "/lost", "/never"}
	require.Equal(t, []string{"POST http://server/lost"}, missing(
		routesOf(t, serving("GET /kept", "POST /lost"), "http://server", paths),
		routesOf(t, serving("GET /kept", "PUT /lost"), "http://server", paths)))
}

// outputs lists the routes, the JSON fields and the metrics that the installed programs show now.
func (n node) outputs() []string {
	n.t.Helper()
	paths := n.release.literals(n.t, "", `^(?:[A-Z]+ )?(/[\w/-]+)$`)
	socket := &http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", api.DefaultSocket)
	}}}
	// The webhook is the one that this test has started, and it signs its own certificate.
	webhook := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
	const metrics = "http://127.0.0.1:9402"
	all := routesOf(n.t, socket, "http://mpsd", paths)
	all = append(all, routesOf(n.t, http.DefaultClient, metrics, paths)...)
	all = append(all, routesOf(n.t, webhook, "https://"+n.webhookAddress, paths)...)
	all = append(all, metricsOf(get(n.t, http.DefaultClient, metrics+"/metrics"))...)
	all = append(all, fieldsOf(n.t, "/v1/status", get(n.t, socket, "http://mpsd/v1/status"))...)

	cases := "'" + n.release.path("tests/cases") + "'/*.yaml"
	emptyNode := "'" + n.release.path("tests/nodes/l4x4.yaml") + "' "
	for name, args := range map[string]string{
		"status": "", "status --cluster": "", "gpus": "", "doctor": "",
		"plan": cases, "plan --lint": cases, "plan --node": emptyNode + cases,
	} {
		all = append(all, fieldsOf(n.t, name, n.Exec("sh", "-c", "mpshare "+name+" "+args+" -o json").Stdout)...)
	}
	return all
}

func get(t *testing.T, client *http.Client, url string) string {
	t.Helper()
	response, err := client.Get(url)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return string(body)
}

// routesOf asks with a method that no route has, so that nothing is done and the answer lists the right ones.
func routesOf(t *testing.T, client *http.Client, server string, paths []string) (routes []string) {
	t.Helper()
	for _, path := range paths {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodOptions, server+path, nil)
		require.NoError(t, err)
		response, err := client.Do(request)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		switch response.StatusCode {
		case http.StatusNotFound:
		case http.StatusMethodNotAllowed:
			for method := range strings.SplitSeq(response.Header.Get("Allow"), ", ") {
				routes = append(routes, method+" "+server+path)
			}
		default: // It takes every method.
			routes = append(routes, "GET "+server+path, "HEAD "+server+path, "POST "+server+path)
		}
	}
	return routes
}

// serving returns a client of a server that has these routes.
func serving(patterns ...string) *http.Client {
	mux := http.NewServeMux()
	for _, pattern := range patterns {
		mux.HandleFunc(pattern, func(http.ResponseWriter, *http.Request) {})
	}
	return &http.Client{Transport: inMemory{mux}}
}

type inMemory struct{ http.Handler }

func (s inMemory) RoundTrip(request *http.Request) (*http.Response, error) {
	recorder := httptest.NewRecorder()
	s.ServeHTTP(recorder, request)
	return recorder.Result(), nil
}

// fieldsOf lists the path and the type of each value in a JSON text.
func fieldsOf(t *testing.T, name, text string) []string {
	t.Helper()
	var value any
	require.NoError(t, json.Unmarshal([]byte(text), &value), name)
	return fieldsUnder(name, value)
}

func fieldsUnder(path string, value any) (fields []string) {
	switch value := value.(type) {
	case map[string]any:
		for key, member := range value {
			fields = append(append(fields, path+"."+key), fieldsUnder(path+"."+key, member)...)
		}
	case []any:
		for _, item := range value {
			fields = append(fields, fieldsUnder(path+"[]", item)...)
		}
	case nil:
	default:
		fields = []string{fmt.Sprintf("%s: %T", path, value)}
	}
	return fields
}

var label = regexp.MustCompile(`(\w+)="(?:[^"\\]|\\.)*"`)

// metricsOf lists each metric of a scrape with its type, and with each of its labels.
func metricsOf(scrape string) (metrics []string) {
	for line := range strings.Lines(scrape) {
		if declaration, ok := strings.CutPrefix(line, "# TYPE "); ok {
			metrics = append(metrics, "metric "+strings.TrimSpace(declaration))
		} else if name, labels, ok := strings.Cut(line, "{"); ok && line[0] != '#' {
			for _, match := range label.FindAllStringSubmatch(labels, -1) {
				metrics = append(metrics, "metric "+name+"{"+match[1]+"}")
			}
		}
	}
	return metrics
}
