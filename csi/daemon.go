package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// daemon is a client of the HTTP API of this node's Lamella daemon.
//
// Its calls take no context. Hanging up would cancel the work, and then an import or an upload
// that outlasts the orchestrator's deadline would start again for ever.
type daemon struct {
	socket    string
	transport *http.Transport
}

// fields is the body of a request.
type fields map[string]any

func newDaemon(socket string) *daemon {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	// The daemon takes one request on each connection.
	return &daemon{socket, &http.Transport{DialContext: dial, DisableKeepAlives: true}}
}

// daemonError is a refusal by the daemon.
type daemonError struct {
	Code    string
	Reason  string
	Message string
}

func (e *daemonError) Error() string { return e.Message }

// GRPCStatus gives Unavailable to whatever may have had an effect, so that the orchestrator
// repeats the call until it knows the outcome.
func (e *daemonError) GRPCStatus() *status.Status {
	code, known := map[string]codes.Code{
		"invalid":     codes.InvalidArgument,
		"not_found":   codes.NotFound,
		"exists":      codes.AlreadyExists,
		"busy":        codes.Aborted,
		"unsupported": codes.FailedPrecondition,
		"damaged":     codes.DataLoss,
	}[e.Code]
	if !known {
		code = codes.Unavailable
	}
	return status.New(code, e.Message)
}

// refusedAs tells whether the daemon answered with that error code.
func refusedAs(err error, code string) bool {
	var refusal *daemonError
	return errors.As(err, &refusal) && refusal.Code == code
}

// ignoring returns nil if the daemon answered with that error code.
func ignoring(code string, err error) error {
	if refusedAs(err, code) {
		return nil
	}
	return err
}

func (d *daemon) send(method, route string, body []byte, result any) error {
	request, err := http.NewRequest(method, "http://localhost/v1/"+route, bytes.NewReader(body))
	if err != nil {
		return err
	}
	failure := struct{ Error *daemonError }{&daemonError{}}
	response, err := d.transport.RoundTrip(request)
	if err == nil {
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			result = &failure
		}
		err = json.NewDecoder(response.Body).Decode(result)
	}
	if err != nil {
		return status.Errorf(codes.Unavailable,
			"the Lamella daemon at %s does not answer (%v); see that it runs", d.socket, err)
	}
	if response.StatusCode != http.StatusOK {
		return failure.Error
	}
	return nil
}

func (d *daemon) get(route string, result any) error {
	return d.send(http.MethodGet, route, nil, result)
}

func (d *daemon) post(route string, request fields) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	return d.send(http.MethodPost, route, body, new(json.RawMessage))
}

type attachment struct {
	Name    string
	Path    string
	Clients int
}

type daemonStatus struct {
	Attachments []attachment
	Store       *struct {
		Host  string
		Moved []struct{ Name string }
	}
}

// host returns this node's name in the store.
func (d *daemon) host() (string, error) {
	var state daemonStatus
	if err := d.get("status", &state); err != nil {
		return "", err
	}
	if state.Store == nil {
		return "", status.Error(codes.FailedPrecondition,
			"this node's daemon has no store, and volumes need one; run 'lamella store set' there")
	}
	return state.Store.Host, nil
}

// localName is an image, a disk or a snapshot on this node.
type localName struct {
	Name         string
	SizeBytes    int64 `json:"size_bytes"`
	ChangedBytes int64 `json:"changed_bytes"`
	Created      time.Time
	Published    bool
	Labels       map[string]string
	Attachments  []attachment
}

// inspect returns nil if this node has no such name.
func (d *daemon) inspect(name string) (*localName, error) {
	var found localName
	if err := d.get("refs/"+name, &found); err != nil {
		return nil, ignoring("not_found", err)
	}
	return &found, nil
}

func (d *daemon) snapshotsOf(disk string) (found []localName, err error) {
	err = d.get("refs?prefix="+url.QueryEscape(disk+"@"), &found)
	return found, err
}

// storedName is a name in the store. A damaged one has only Name and Error.
type storedName struct {
	Name      string
	Kind      string
	SizeBytes int64 `json:"size_bytes"`
	Created   time.Time
	Tenant    string
	Error     string
}

// stored lists the store's names that match a pattern, in byte order.
func (d *daemon) stored(pattern string) (found []storedName, err error) {
	err = d.get("store/refs?match="+url.QueryEscape(pattern), &found)
	return found, err
}

// ownership says which host has a disk of the store.
type ownership struct {
	Host       string
	HandedOver bool `json:"handed_over"`
	State      storedName
	Newest     storedName
}

func (d *daemon) ownerOf(disk string, withNewest bool) (owner ownership, err error) {
	err = d.get(fmt.Sprintf("store/owners/%s?newest=%t", disk, withNewest), &owner)
	return owner, err
}

// push waits until a name is in the store. After the timeout it fails as busy, and the upload
// goes on.
func (d *daemon) push(name string, timeout time.Duration) error {
	return d.post("push", fields{"ref": name, "timeout_ms": timeout.Milliseconds()})
}

// remove removes a name from this node, if it is there.
func (d *daemon) remove(name string) error {
	return ignoring("not_found", d.post("remove", fields{"names": []string{name}}))
}

// removeStored removes a name from the store, if it is there.
func (d *daemon) removeStored(name string) error {
	return ignoring("not_found", d.post("store/remove", fields{"names": []string{name}}))
}
