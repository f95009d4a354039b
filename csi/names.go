package main

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

// A volume's id is the name of its disk, and a snapshot's id is its DISK@NAME. Both follow from the
// request alone, so a repeated call finds what the first one made.

// A volume that has a source carries a digest of it after this. Labels do not travel through the
// store, so only its id can tell every node what it started as.
const sourceMark = ".from-"

var (
	lamellaName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9._-]{0,127}$`)
	// Two such names, their prefixes and a source's digest fit the 128 bytes that CSI allows an id.
	shortName = regexp.MustCompile(`^[A-Za-z0-9._-]{1,52}$`)
)

func digest(text string) string {
	return fmt.Sprintf("%.20x", sha256.Sum256([]byte(text)))
}

// nameFor returns the Lamella name for one of the orchestrator's, which may be any text.
func nameFor(name string) string {
	if shortName.MatchString(name) && !strings.Contains(name, sourceMark) {
		return "csi-" + name
	}
	return "csi_" + digest(name)
}

// sourceOf returns the volume, snapshot or image that a new volume starts as, or "".
func sourceOf(request *csi.CreateVolumeRequest) string {
	source := request.VolumeContentSource
	return cmp.Or(source.GetVolume().GetVolumeId(), source.GetSnapshot().GetSnapshotId(),
		request.Parameters["image"])
}

func idFor(request *csi.CreateVolumeRequest) string {
	if source := sourceOf(request); source != "" {
		return nameFor(request.Name) + sourceMark + digest(source)[:8]
	}
	return nameFor(request.Name)
}

// idOfNamed returns the id of the volume that the orchestrator knows by this name, or "".
func (d *driver) idOfNamed(name string) (string, error) {
	for _, pattern := range []string{nameFor(name), nameFor(name) + sourceMark + "*"} {
		stored, err := d.daemon.stored(pattern)
		if err != nil {
			return "", err
		}
		for _, one := range stored {
			if one.Kind == "disk" {
				return one.Name, nil
			}
		}
	}
	return "", nil
}

// volumeOf returns the volume of a snapshot, or false if no snapshot can have that id.
func volumeOf(snapshot string) (string, bool) {
	volume, name, _ := strings.Cut(snapshot, "@")
	return volume, lamellaName.MatchString(volume) && lamellaName.MatchString(name)
}

// isAutomatic tells whether a volume's schedule took the snapshot.
func isAutomatic(snapshot string) bool { return strings.Contains(snapshot, "@auto-") }

// isOwnName tells whether nameFor may have made the name.
func isOwnName(name string) bool {
	return strings.HasPrefix(name, "csi-") || strings.HasPrefix(name, "csi_")
}
