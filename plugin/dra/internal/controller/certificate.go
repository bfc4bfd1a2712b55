package controller

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"net/url"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"mpshare.dev/mpshare/internal/service"
	"mpshare.dev/mpshare/internal/wait"
)

const (
	// refreshEvery is also how long a `helm upgrade --force` can leave the API server without the certificate.
	refreshEvery = 10 * time.Second
	// A certificate lasts a year.
	renewWithin = 90 * 24 * time.Hour
	bundleKey   = "ca.crt"
)

// certificate is the webhook's own. The leader keeps it in a Secret, which the chart creates empty, and every replica loads it
// from there. Both poll: an informer would need the right to list, and the chart grants get and update on one name.
type certificate struct {
	Options
	client  client.Client
	log     logrus.FieldLogger
	current atomic.Pointer[tls.Certificate]
}

func (c *certificate) keepRenewed(ctx context.Context) error {
	var failures service.ErrorLog
	for delay := time.Duration(0); wait.Sleep(ctx, delay); delay = refreshEvery {
		failures.Warn(c.log, c.renew(ctx), "can't renew the certificate")
	}
	return nil
}

// startLoading waits for the first certificate, and reports whether ctx lasted.
func (c *certificate) startLoading(ctx context.Context) bool {
	var failures service.ErrorLog
	for err := c.load(ctx); err != nil && wait.Sleep(ctx, time.Second); err = c.load(ctx) {
		failures.Warn(c.log, err, "waiting for a certificate")
	}
	go func() {
		for wait.Sleep(ctx, refreshEvery) {
			failures.Warn(c.log, c.load(ctx), "can't reload the certificate")
		}
	}()
	return ctx.Err() == nil
}

// load takes the Secret's certificate into use, once the API server trusts it.
func (c *certificate) load(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, refreshEvery)
	defer cancel()
	secret, configuration, err := c.read(ctx)
	if err != nil {
		return err
	}
	pair, err := keyPair(secret)
	if err != nil || !bytes.Contains(configuration.Webhooks[0].ClientConfig.CABundle, secret.Data[corev1.TLSCertKey]) {
		return fmt.Errorf("the leader has yet to put a trusted certificate in Secret %s", c.Secret)
	}
	c.current.Store(&pair)
	return nil
}

// renew makes a certificate if there is no good one, and has the API server trust it.
func (c *certificate) renew(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, refreshEvery)
	defer cancel()
	secret, configuration, err := c.read(ctx)
	if err != nil {
		return err
	}
	host := hostOf(configuration.Webhooks[0].ClientConfig)
	pair, err := keyPair(secret)
	if err != nil || pair.Leaf.VerifyHostname(host) != nil || time.Until(pair.Leaf.NotAfter) < renewWithin {
		chain, key, err := cert.GenerateSelfSignedCertKey(host, nil, nil)
		if err != nil {
			return err
		}
		bundle := chain
		if pair.Leaf != nil { // The replicas serve the old one until they next load, so it stays trusted.
			bundle = slices.Concat(chain, secret.Data[corev1.TLSCertKey])
		}
		secret.Data = map[string][]byte{corev1.TLSCertKey: chain, corev1.TLSPrivateKeyKey: key, bundleKey: bundle}
		if err := c.client.Update(ctx, secret); err != nil {
			return fmt.Errorf("store the webhook's certificate: %w", err)
		}
	}
	if !bytes.Contains(secret.Data[bundleKey], secret.Data[corev1.TLSCertKey]) { // Someone has put in their own.
		secret.Data[bundleKey] = slices.Concat(secret.Data[bundleKey], secret.Data[corev1.TLSCertKey])
	}
	stale := false
	for i := range configuration.Webhooks {
		hook := &configuration.Webhooks[i].ClientConfig
		stale = stale || !bytes.Equal(hook.CABundle, secret.Data[bundleKey])
		hook.CABundle = secret.Data[bundleKey]
	}
	if !stale {
		return nil
	}
	return c.client.Update(ctx, configuration)
}

func (c *certificate) read(ctx context.Context) (*corev1.Secret, *registrationv1.MutatingWebhookConfiguration, error) {
	secret, configuration := &corev1.Secret{}, &registrationv1.MutatingWebhookConfiguration{}
	if err := c.client.Get(ctx, client.ObjectKey{Namespace: c.Namespace, Name: c.Secret}, secret); err != nil {
		return nil, nil, fmt.Errorf("read the webhook's certificate: %w", err)
	}
	if err := c.client.Get(ctx, client.ObjectKey{Name: c.Configuration}, configuration); err != nil {
		return nil, nil, fmt.Errorf("read the webhook's configuration: %w", err)
	}
	if len(configuration.Webhooks) == 0 {
		return nil, nil, fmt.Errorf("%s has no webhooks; install the chart again", c.Configuration)
	}
	return secret, configuration, nil
}

func keyPair(secret *corev1.Secret) (tls.Certificate, error) {
	return tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
}

// hostOf returns the name under which the API server calls the webhook.
func hostOf(hook registrationv1.WebhookClientConfig) string {
	if hook.Service != nil {
		return hook.Service.Name + "." + hook.Service.Namespace + ".svc"
	}
	address, _ := url.Parse(*hook.URL) // The API server has checked it.
	return address.Hostname()
}
