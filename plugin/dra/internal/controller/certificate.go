package controller

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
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
// from there. They poll: an informer would need the right to list, and the chart grants get and update on one name.
type certificate struct {
	Options
	client  client.Client
	elected <-chan struct{}
	log     logrus.FieldLogger
	current atomic.Pointer[tls.Certificate]
}

// start waits for the first certificate, and reports whether ctx lasted.
func (c *certificate) start(ctx context.Context) bool {
	var failures service.ErrorLog
	for err := c.refresh(ctx); err != nil && wait.Sleep(ctx, time.Second); err = c.refresh(ctx) {
		failures.Warn(c.log, err, "waiting for a certificate")
	}
	go func() {
		for wait.Sleep(ctx, refreshEvery) {
			failures.Warn(c.log, c.refresh(ctx), "can't refresh the certificate")
		}
	}()
	return ctx.Err() == nil
}

// refresh takes the Secret's certificate into use, once the API server trusts it.
func (c *certificate) refresh(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, refreshEvery)
	defer cancel()
	secret, configuration := &corev1.Secret{}, &registrationv1.MutatingWebhookConfiguration{}
	err := errors.Join(c.client.Get(ctx, client.ObjectKey{Namespace: c.Namespace, Name: c.Secret}, secret),
		c.client.Get(ctx, client.ObjectKey{Name: c.Configuration}, configuration))
	if err != nil {
		return err
	} else if len(configuration.Webhooks) == 0 {
		return fmt.Errorf("%s has no webhooks; install the chart again", c.Configuration)
	}
	select {
	case <-c.elected:
		if err := c.renew(ctx, secret, configuration); err != nil {
			return err
		}
	default:
	}
	pair, err := keyPair(secret)
	if err != nil || !bytes.Equal(configuration.Webhooks[0].ClientConfig.CABundle, secret.Data[bundleKey]) {
		return fmt.Errorf("the leader has yet to put a trusted certificate in Secret %s", c.Secret)
	}
	c.current.Store(&pair)
	return nil
}

// renew makes a certificate if there is no good one, and has the API server trust it.
func (c *certificate) renew(ctx context.Context, secret *corev1.Secret, configuration *registrationv1.MutatingWebhookConfiguration) error {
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
