package main

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func (d *driver) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	response := &csi.ControllerGetCapabilitiesResponse{}
	for _, kind := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
	} {
		response.Capabilities = append(response.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: kind}},
		})
	}
	return response, nil
}

// CreateVolume returns once the volume is in the store, so that any node can stage it.
func (d *driver) CreateVolume(_ context.Context, request *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	class, err := checkCreation(request)
	if err != nil {
		return nil, err
	}
	id := idFor(request)
	unlock, err := d.locks.lock(id)
	if err != nil {
		return nil, err
	}
	defer unlock()

	v, err := d.find(id)
	size := v.State.SizeBytes
	if isNotFound(err) {
		size, err = d.createVolume(id, request, class)
	} else if err == nil {
		err = d.finishCreation(v, request.CapacityRange, class)
	}
	if err != nil {
		return nil, err
	}
	return &csi.CreateVolumeResponse{Volume: &csi.Volume{
		VolumeId:      id,
		CapacityBytes: size,
		VolumeContext: ownParameters(request.Parameters),
		ContentSource: request.VolumeContentSource,
	}}, nil
}

func checkCreation(request *csi.CreateVolumeRequest) (parameters, error) {
	if err := require("name", request.Name); err != nil {
		return parameters{}, err
	}
	if err := checkCapabilities(request.VolumeCapabilities...); err != nil {
		return parameters{}, err
	}
	if len(request.MutableParameters) > 0 {
		return parameters{}, invalid("mutable parameters are not supported; put them in the StorageClass")
	}
	return parseParameters(request.Parameters)
}

func (d *driver) createVolume(id string, request *csi.CreateVolumeRequest, class parameters) (int64, error) {
	if other, err := d.idOfNamed(request.Name); err != nil {
		return 0, err
	} else if other != "" && other != id {
		return 0, status.Errorf(codes.AlreadyExists, "the volume '%s' has this name, but started as "+
			"something else; delete it, or choose another name", other)
	}
	if earlier, err := d.daemon.stored(id + "@*"); err != nil {
		return 0, err
	} else if len(earlier) > 0 {
		return 0, status.Errorf(codes.AlreadyExists, "'%s' remains of an earlier volume of this name; "+
			"delete that snapshot, or choose another name", earlier[0].Name)
	}
	// This node may have a copy of an earlier volume, or the disk of a call that was cut short.
	if err := d.discardCopy(id, true); err != nil {
		return 0, err
	}
	size, err := d.createDisk(id, request, class)
	if err != nil {
		return 0, err
	}
	err = d.release(volume{id: id, isOwn: true})
	if refusedAs(err, "exists") {
		// The orchestrator has repeated the call, and another node was quicker.
		err = cmp.Or(d.discardCopy(id, false), status.Error(codes.Aborted, err.Error()))
	}
	return size, err
}

// finishCreation answers the repeat of a call that has published its volume.
func (d *driver) finishCreation(v volume, wanted *csi.CapacityRange, class parameters) error {
	if size := v.State.SizeBytes; size < wanted.GetRequiredBytes() || size > limitOf(wanted) {
		return status.Errorf(codes.AlreadyExists, "the volume '%s' exists with %s", v.id, sizeText(size))
	}
	if class.tenant != "" && class.tenant != v.State.Tenant {
		return status.Errorf(codes.AlreadyExists, "the volume '%s' exists, but not for the tenant '%s'",
			v.id, class.tenant)
	}
	// The volume works without this, because a node that wants it asks its holder for it.
	if v.isHeldHere() {
		if err := d.release(v); err != nil {
			slog.Info("a volume stays with this node", "volume", v.id, "reason", err)
		}
	}
	return nil
}

// DeleteVolume leaves the snapshots that the orchestrator took. Other nodes' copies expire.
func (d *driver) DeleteVolume(_ context.Context, request *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	id := request.VolumeId
	if err := require("volume id", id); err != nil || !lamellaName.MatchString(id) {
		return &csi.DeleteVolumeResponse{}, err
	}
	return &csi.DeleteVolumeResponse{}, d.locks.with(id, func() error {
		v, err := d.find(id)
		if err == nil {
			err = inOrder(func() error { return d.discardStaleCopy(v) }, func() error { return d.release(v) })
		} else if isNotFound(err) {
			// An id that names an image must not remove it.
			if other, err := d.daemon.stored(id); err != nil || len(other) > 0 {
				return err
			}
			if local, err := d.daemon.inspect(id); err != nil || local != nil && !isOwnName(id) {
				return err
			}
			err = nil
		}
		if err != nil {
			return err
		}
		if err := d.discardCopy(id, true); err != nil {
			return err
		}
		automatic, err := d.daemon.stored(id + "@auto-*")
		for _, one := range automatic {
			if err == nil {
				err = d.daemon.removeStored(one.Name)
			}
		}
		if err != nil {
			return err
		}
		return d.daemon.removeStored(id)
	})
}

// ControllerUnpublishVolume is how one node asks another to hand over a volume that it no longer
// uses. The driver does not claim it, so no orchestrator calls it.
func (d *driver) ControllerUnpublishVolume(_ context.Context, request *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error) {
	return &csi.ControllerUnpublishVolumeResponse{}, d.locks.with(request.VolumeId, func() error {
		v, err := d.find(request.VolumeId)
		if err != nil || v.HandedOver {
			return err
		}
		return d.release(v)
	})
}

func (d *driver) ValidateVolumeCapabilities(_ context.Context, request *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if err := require("volume id", request.VolumeId); err != nil {
		return nil, err
	}
	refusal := checkCapabilities(request.VolumeCapabilities...)
	if len(request.VolumeCapabilities) == 0 {
		return nil, refusal
	}
	if _, err := d.find(request.VolumeId); err != nil {
		return nil, err
	}
	if refusal == nil {
		_, refusal = parseParameters(request.Parameters)
	}
	if refusal != nil {
		return &csi.ValidateVolumeCapabilitiesResponse{Message: status.Convert(refusal).Message()}, nil
	}
	return &csi.ValidateVolumeCapabilitiesResponse{Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{
		VolumeContext:      request.VolumeContext,
		VolumeCapabilities: request.VolumeCapabilities,
		Parameters:         request.Parameters,
	}}, nil
}

// ControllerExpandVolume only checks the size. Disks are sparse, so there is nothing to reserve,
// and the node that has the volume staged grows it.
func (d *driver) ControllerExpandVolume(_ context.Context, request *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	if err := require("volume id", request.VolumeId); err != nil {
		return nil, err
	}
	if request.CapacityRange == nil {
		return nil, invalid("the request has no capacity range")
	}
	v, err := d.find(request.VolumeId)
	if err != nil {
		return nil, err
	}
	size, err := chooseSize(request.CapacityRange, v.State.SizeBytes)
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: size, NodeExpansionRequired: true}, err
}
