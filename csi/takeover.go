package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"path/filepath"
	"slices"
	"time"
)

const fencingInterval = 2 * time.Second

// takeOver gives this node a volume whose node has died. Unless it is confirmed, it only says how
// much that would lose. The name is the volume's id, or the orchestrator's name for it.
func (d *driver) takeOver(name string, confirmed bool, out io.Writer) error {
	v, err := d.find(name)
	if isNotFound(err) {
		var id string
		if id, err = d.idOfNamed(name); err == nil {
			v, err = d.find(cmp.Or(id, name))
		}
	}
	if err != nil {
		return err
	}
	if v.isHeldElsewhere() {
		err = d.peers.askToRelease(v.id, v.Host)
	}
	if !errors.As(err, new(unreachable)) {
		if err == nil {
			fmt.Fprintf(out, "'%s' needs no take-over, and has lost nothing.\n", v.id)
		}
		return err
	}

	owner, err := d.daemon.ownerOf(v.id, true)
	if err != nil {
		return err
	}
	if !confirmed {
		fmt.Fprintf(out, "The host '%s' holds '%s', and does not answer.\n", v.Host, v.id)
		describeLoss(out, "would lose", owner.Newest)
		return errors.New("nothing was changed; see that the host is off, and add --yes")
	}
	if err := d.discardCopy(v.id, true); err != nil {
		return err
	}
	if err := d.pull(v.id, true); err != nil {
		return err
	}
	// The old host may have published once more meanwhile.
	if owner, err = d.daemon.ownerOf(v.id, true); err != nil {
		return err
	}
	fmt.Fprintf(out, "Took '%s' over from the host '%s'. It can now be used on any node.\n", v.id, v.Host)
	describeLoss(out, "has lost", owner.Newest)
	return nil
}

func describeLoss(out io.Writer, verb string, start storedName) {
	fmt.Fprintf(out, "The take-over %s whatever was written after %s (%v ago), the time of '%s'.\n",
		verb, start.Created.UTC().Format(time.RFC3339),
		time.Since(start.Created).Round(time.Second), start.Name)
}

// fence cuts this node's pods off from the volumes that another node has taken over. The store
// refuses their writes anyway, but the pods must not go on believing that those are kept.
func (d *driver) fence() error {
	var state daemonStatus
	if err := d.daemon.get("status", &state); err != nil || state.Store == nil {
		return err
	}
	var failures []error
	for _, one := range state.Attachments {
		isMoved := slices.Contains(state.Store.Moved, struct{ Name string }{one.Name})
		if !isMoved || filepath.Dir(one.Path) != d.files {
			continue
		}
		// It takes no lock, since an unmount that holds one may be waiting for this very file.
		v, err := d.find(one.Name)
		if err == nil && !v.isHeldHere() {
			err = d.cutOff(v)
		}
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}

// cutOff ends the file of a volume that this node no longer holds, even under a pod.
func (d *driver) cutOff(v volume) error {
	disk, err := d.daemon.inspect(v.id)
	if disk == nil || len(disk.Attachments) == 0 {
		return err
	}
	slog.Warn("detaching a volume that was taken over", "volume", v.id, "host", v.Host)
	return ignoring("not_found", d.daemon.post("detach", fields{"name": v.id, "force": true}))
}

func (d *driver) keepFencing() {
	for range time.Tick(fencingInterval) {
		if err := d.fence(); err != nil {
			slog.Warn("cannot check for volumes that were taken over", "error", err)
		}
	}
}
