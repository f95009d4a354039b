package main

// What a new volume starts as.

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// createDisk makes a volume's disk on this node, and returns its size.
func (d *driver) createDisk(id string, request *csi.CreateVolumeRequest, class parameters) (size int64, err error) {
	wanted, source := request.CapacityRange, request.VolumeContentSource
	// The expiry removes the disk if this call is cut short and its repeat goes to another node.
	creation := fields{"names": []string{id}, "expire_ms": cacheTime.Milliseconds()}
	if class.tenant != "" {
		creation["tenant"] = class.tenant
	}
	forkFrom := func(name string) error {
		origin, err := d.daemon.inspect(name)
		if err != nil {
			return err
		}
		if origin == nil {
			return status.Errorf(codes.Aborted, "'%s' was removed meanwhile", name)
		}
		// The source's own size was rounded up to a block.
		if least := wanted.GetRequiredBytes(); least > 0 && least <= origin.SizeBytes-blockBytes {
			return tooSmall(least, origin.SizeBytes)
		}
		if size, err = chooseSize(wanted, origin.SizeBytes); err != nil {
			return err
		}
		// Growing an ext4 fetches its metadata, so that is left to the node that mounts it.
		creation["from"], creation["size_bytes"], creation["capacity_only"] = name, size, true
		return d.daemon.post("create", creation)
	}

	switch {
	case source.GetVolume() != nil:
		err = d.withCurrentState(source.GetVolume().VolumeId, func() error {
			return forkFrom(source.GetVolume().VolumeId)
		})
	case source.GetSnapshot() != nil:
		err = d.withSnapshot(source.GetSnapshot().SnapshotId, forkFrom)
	case class.image != "":
		err = d.withFittingImage(class, wanted, forkFrom)
	default:
		if size, err = chooseSize(wanted, 0); err == nil {
			creation["size_bytes"] = size
			creation["mkfs"] = slices.ContainsFunc(request.VolumeCapabilities,
				func(one *csi.VolumeCapability) bool { return one.GetMount() != nil })
			err = d.daemon.post("create", creation)
		}
	}
	return size, err
}

// withSnapshot runs work while this node has a snapshot of the store.
func (d *driver) withSnapshot(id string, work func(name string) error) error {
	if _, valid := volumeOf(id); !valid {
		return status.Errorf(codes.NotFound, "there is no snapshot '%s'", id)
	}
	return d.locks.with(id, func() error {
		local, err := d.daemon.inspect(id)
		if err != nil {
			return err
		}
		if err := d.daemon.post("pull", fields{"name": id}); err != nil {
			return err
		}
		err = work(id)
		// The name would pin the snapshot's data in the store after its deletion. One that the
		// driver chose may be here from a call that was cut short.
		if _, name, _ := strings.Cut(id, "@"); local == nil || isOwnName(name) {
			err = cmp.Or(err, d.daemon.remove(id))
		}
		return err
	})
}

// withFittingImage runs work with the image of a class. An import leaves room to spare, and an ext4
// cannot shrink, so a claim that is smaller gets a container image at its own size.
func (d *driver) withFittingImage(class parameters, wanted *csi.CapacityRange, work func(name string) error) error {
	var roomy *localName
	refusal := d.withImage(class, 0, func(name string) (err error) {
		if roomy, err = d.daemon.inspect(name); err != nil {
			return err
		}
		return work(name)
	})
	if status.Code(refusal) != codes.OutOfRange || !isContainerImage(class.image) || roomy == nil {
		return refusal
	}
	if wanted.GetRequiredBytes() == 0 {
		wanted = &csi.CapacityRange{RequiredBytes: wanted.GetLimitBytes() / blockBytes * blockBytes}
	}
	size, err := chooseSize(wanted, 0)
	if err != nil {
		return err
	}
	// The orchestrator repeats a refused call for ever, and each import fetches the image again.
	if size <= roomy.ChangedBytes {
		return status.Errorf(codes.OutOfRange, "'%s' takes more than %s; ask for a larger volume",
			class.image, sizeText(size))
	}
	return d.withImage(class, size, work)
}

// withImage runs work while this node has the image of a class. A container image is imported once
// for the whole store, so that its volumes share their data. With a size of 0, the import chooses one.
func (d *driver) withImage(class parameters, size int64, work func(name string) error) error {
	name := class.image
	if isContainerImage(name) {
		name = "csi.image-" + digest(class.tenant+" "+class.image)
	}
	if size > 0 {
		name = fmt.Sprintf("%s-%d", name, size)
	}
	return d.locks.with(name, func() error {
		stored, err := d.daemon.stored(name)
		switch {
		case err != nil:
			return err
		case len(stored) > 0 && stored[0].Kind == "disk":
			return invalid("'%s' is a disk and not an image; make one of it with 'lamella tag'", name)
		case len(stored) > 0:
			// Another node's import may have been published before this node's.
			err = d.daemon.post("pull", fields{"name": name, "replace": name != class.image})
		case isContainerImage(class.image):
			err = d.importImage(class, name, size)
		default:
			return invalid("the store has no image '%[1]s'; run 'lamella push %[1]s' where it is", name)
		}
		if err != nil {
			return err
		}
		return work(name)
	})
}

func (d *driver) importImage(class parameters, name string, size int64) error {
	request := fields{"source": class.image, "name": name, "plain_http": class.plainHTTP,
		"labels": fields{"lamella-csi/image": class.image}}
	if class.tenant != "" {
		request["tenant"] = class.tenant
	}
	if size > 0 {
		request["size_bytes"] = size
	}
	err := ignoring("exists", d.daemon.post("import", request))
	// An import without a size has worked, so only the size can be at fault.
	var refusal *daemonError
	if size > 0 && errors.As(err, &refusal) && refusal.Code == "invalid" {
		return status.Errorf(codes.OutOfRange, "%s; ask for a larger volume", refusal.Reason)
	}
	if refusedAs(err, "not_found") {
		return invalid("the parameter image is wrong: %v", err)
	}
	if err != nil {
		return err
	}
	err = d.daemon.push(name, uploadTimeout)
	if refusedAs(err, "exists") {
		return status.Errorf(codes.Aborted, "another node has imported '%s' meanwhile", class.image)
	}
	return err
}
