package main

// A snapshot or a clone of a volume that is in use must be taken on its node, but the orchestrator
// calls one controller. So each node's driver also serves the controller's calls to its peers, over
// TLS with a key that all of them share.

import (
	"bytes"
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

const (
	peerTimeout = 3 * time.Second
	// A call with this header was sent to the holder of its volume, and is not passed on again.
	forwardedHeader = "lamella-forwarded"
	// The entry of GetPluginInfo's manifest that has a node's name in the store.
	hostEntry   = "host"
	shortestKey = 32
)

// Both ends notice when the other has died during a long call.
var (
	peerPings      = keepalive.ClientParameters{Time: 20 * time.Second}
	peerPingPolicy = keepalive.EnforcementPolicy{MinTime: 10 * time.Second}
)

type peers struct {
	// Each is HOST:PORT, where the host may resolve to many addresses.
	names       []string
	credentials credentials.TransportCredentials
	// The last known address of each host of the store.
	addresses sync.Map
}

// credentialsFrom derives one key pair from the shared secret. Each end must prove that it has it.
func credentialsFrom(keyFile string) (credentials.TransportCredentials, error) {
	secret, err := os.ReadFile(keyFile)
	if err != nil {
		return nil, fmt.Errorf("cannot read the peers' key: %w", err)
	}
	if secret = bytes.TrimSpace(secret); len(secret) < shortestKey {
		return nil, fmt.Errorf("the key in %s is too short; make one with 'openssl rand -hex 32'", keyFile)
	}
	seed := sha256.Sum256(secret)
	key := ed25519.NewKeyFromSeed(seed[:])
	public := key.Public().(ed25519.PublicKey)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	if err != nil {
		return nil, err
	}
	return credentials.NewTLS(&tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		ClientAuth:   tls.RequireAnyClientCert,
		// The key itself is compared below, in place of a chain of certificates.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if !public.Equal(state.PeerCertificates[0].PublicKey) {
				return errors.New("the peer has another key")
			}
			return nil
		},
	}), nil
}

func (p *peers) resolve() (addresses []string, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), peerTimeout)
	defer cancel()
	for _, name := range p.names {
		host, port, _ := net.SplitHostPort(name)
		found, failure := net.DefaultResolver.LookupHost(ctx, host)
		err = cmp.Or(err, failure)
		for _, one := range found {
			addresses = append(addresses, net.JoinHostPort(one, port))
		}
	}
	return addresses, err
}

func (p *peers) call(ctx context.Context, address, method string, request, response any) error {
	connection, err := grpc.NewClient("passthrough:///"+address, grpc.WithNoProxy(),
		grpc.WithTransportCredentials(p.credentials), grpc.WithKeepaliveParams(peerPings))
	if err != nil {
		return err
	}
	defer connection.Close()
	return connection.Invoke(ctx, method, request, response)
}

// hostAt returns the name that a peer has in the store.
func (p *peers) hostAt(address string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), peerTimeout)
	defer cancel()
	var info csi.GetPluginInfoResponse
	err := p.call(ctx, address, csi.Identity_GetPluginInfo_FullMethodName, &csi.GetPluginInfoRequest{}, &info)
	if err == nil {
		p.addresses.Store(info.Manifest[hostEntry], address)
	}
	return info.Manifest[hostEntry], err
}

// unreachable says that no peer answers as the holder of a volume.
type unreachable struct{ heldElsewhere }

func (e unreachable) Error() string {
	return fmt.Sprintf("%v, whose driver does not answer; wait for it, or if that node has died, run "+
		"'lamella-csi take-over %s' on another", e.heldElsewhere, e.volume)
}

func (e unreachable) GRPCStatus() *status.Status { return status.New(codes.Unavailable, e.Error()) }

// addressOf returns nothing if no peer answers as that host.
func (p *peers) addressOf(host string) string {
	if known, found := p.addresses.Load(host); found {
		if name, _ := p.hostAt(known.(string)); name == host {
			return known.(string)
		}
	}
	addresses, _ := p.resolve()
	answers := make(chan string, len(addresses))
	for _, address := range addresses {
		go func() {
			if name, _ := p.hostAt(address); name != host {
				address = ""
			}
			answers <- address
		}()
	}
	for range addresses {
		if address := <-answers; address != "" {
			return address
		}
	}
	return ""
}

// A response passes through whole, as the unknown fields of an empty message.
func (p *peers) forwardToHolder(ctx context.Context, held heldElsewhere, method string, request any) (any, error) {
	if len(metadata.ValueFromIncomingContext(ctx, forwardedHeader)) > 0 {
		return nil, status.Error(codes.Aborted, held.Error())
	}
	address := p.addressOf(held.host)
	if address == "" {
		return nil, unreachable{held}
	}
	response := &emptypb.Empty{}
	return response, p.call(metadata.AppendToOutgoingContext(ctx, forwardedHeader, "1"), address, method, request, response)
}

func (p *peers) askToRelease(volume, host string) error {
	_, err := p.forwardToHolder(context.Background(), heldElsewhere{volume, host},
		csi.Controller_ControllerUnpublishVolume_FullMethodName,
		&csi.ControllerUnpublishVolumeRequest{VolumeId: volume})
	return err
}

// forwardToAny sends a call to a node that works. Calls with the same subject go to the same node
// while it does, so a repeat waits for the first call, and a source is pulled once.
func (p *peers) forwardToAny(ctx context.Context, method string, request any) (any, error) {
	addresses, err := p.resolve()
	subject := subjectOf(request)
	slices.SortFunc(addresses, func(a, b string) int { return strings.Compare(digest(a+subject), digest(b+subject)) })
	for _, address := range addresses {
		if _, err = p.hostAt(address); err == nil {
			response := &emptypb.Empty{}
			return response, p.call(ctx, address, method, request, response)
		}
	}
	if status.Code(err) == codes.FailedPrecondition {
		return nil, err
	}
	return nil, status.Errorf(codes.Unavailable, "no node's driver answers at %s (%s); see that they run",
		strings.Join(p.names, ", "), status.Convert(err).Message())
}

func subjectOf(request any) string {
	switch request := request.(type) {
	case *csi.CreateVolumeRequest:
		return cmp.Or(sourceOf(request), nameFor(request.Name))
	case interface{ GetSourceVolumeId() string }:
		return request.GetSourceVolumeId()
	case interface{ GetVolumeId() string }:
		return request.GetVolumeId()
	}
	return ""
}
