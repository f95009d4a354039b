"""Packed disk images, archives of every dialect, and what an import costs."""

import base64
import io
import json
import os
import random
import subprocess
import zipfile

import pytest
from containers import (
    Layout,
    directory,
    entry,
    file_in,
    gzipped,
    layout_of,
    piped,
    refuses_import,
    symlink,
    tar_of,
)
from driver import MIB, forbidding_tmpfile, tool

NOISE = random.Random(1).randbytes(2 * MIB)
LOWER = tar_of(entry("lower", b"lower"), entry("name", b"lower"))
UPPER = tar_of(entry("name", b"upper"))


@pytest.fixture
def raw(work):
    """The bytes of disk.raw, which holds an ext4."""
    (work / "tree").mkdir()
    (work / "tree/name").write_text("disk")
    tool("mke2fs", "-q", "-t", "ext4", "-d", work / "tree", work / "disk.raw", "4M")
    return (work / "disk.raw").read_bytes()


def converted(work, kind):
    tool("qemu-img", "convert", "-f", "raw", "-O", *kind.split(), "disk.raw", "out", cwd=work)
    return (work / "out").read_bytes()


def zip_of(**members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return out.getvalue()


def imported(lamella, name, data, *flags):
    (lamella.work / "source").write_bytes(data)
    lamella("import", "source", name, *flags)
    return name


def cat(lamella, ref, path="/name"):
    done = lamella.run("cat", f"{ref}:{path}")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_disk_gives_the_same_bytes_however_it_is_packed(lamella, work, raw):
    qcow2, vmdk = converted(work, "qcow2"), converted(work, "vmdk -o subformat=streamOptimized")
    ovf = entry("vm.ovf", b"<Envelope/>")
    tool("tar", "-Szcf", "sparse", "disk.raw", cwd=work)
    forms = {name: piped(raw, name, "-1") for name in ("gzip", "zstd", "xz", "bzip2", "lz4")}
    forms |= {kind: converted(work, kind) for kind in ("qcow", "qed", "vdi", "parallels")}
    forms |= {
        "vhd": converted(work, "vpc -o force_size=on"),
        "fixed-vhd": converted(work, "vpc -o force_size=on,subformat=fixed"),
        "fixed-vhd-gz": gzipped(converted(work, "vpc -o force_size=on,subformat=fixed")),
        "qcow2-xz": piped(qcow2, "xz", "-1"),
        "sparse-tar": (work / "sparse").read_bytes(),
        "box": gzipped(tar_of(entry("metadata.json", b"{}"), entry("./vm/box.img", qcow2))),
        "by-path": tar_of(entry("var/lib/libvirt/images/vm.qcow2", qcow2)),
        "ova": tar_of(ovf, entry("vm.mf", b"sums"), entry("vm-disk1.vmdk", vmdk)),
        "ova-gz": tar_of(ovf, entry("vm-disk1.vmdk.gz", gzipped(vmdk))),
        "zip": zip_of(README=b"text", disk=raw),
    }
    for name, data in forms.items():
        lamella("export", imported(lamella, name, data), "back")
        assert (work / "back").read_bytes() == raw, name
    for name in ("xz", "vdi", "ova", "zip"):
        done = lamella.run("import", "-", f"piped-{name}", input=forms[name], text=False)
        assert done.returncode == 0, done.stderr
        assert cat(lamella, f"piped-{name}") == "disk"
    (work / "source").write_bytes(forms["xz"])
    assert "it is 4 MiB, and an image is never cut" in refuses_import(
        lamella, "source", "--size", "1M"
    )
    assert "not a container image" in refuses_import(lamella, "source", "--platform", "linux/arm64")


def test_a_packed_disk_cannot_name_other_files(lamella, work, raw):
    for kind in ("qcow2", "qcow", "qed"):
        tool("qemu-img", "create", "-f", kind, "-F", "raw", "-b", work / "disk.raw", work / kind)
        (work / "source").write_bytes(gzipped(tar_of(entry("a", (work / kind).read_bytes()))))
        assert "--allow-backing" in refuses_import(lamella, "source"), kind
    # qemu-img would read this as if its parent were all zeros.
    differencing = bytearray(converted(work, "vpc"))
    differencing[63] = 4
    (work / "source").write_bytes(differencing)
    assert "differencing" in refuses_import(lamella, "source")


def test_a_vmdk_descriptor_is_known_however_it_was_saved(lamella, work, raw):
    descriptor = converted(work, "vmdk -o subformat=monolithicFlat")
    bare = descriptor.partition(b"\n")[2]
    forms = (bare, b"# Edited\n\n" + bare.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + descriptor)
    for number, text in enumerate(forms):
        assert cat(lamella, imported(lamella, f"d{number}", text, "--allow-backing")) == "disk"
        assert "--allow-backing" in refuses_import(lamella, "source")


def test_a_truncated_disk_is_refused(lamella, work):
    (work / "disk.raw").write_bytes(NOISE + NOISE[:512])
    for kind in ("qcow2", "qcow", "qed", "vmdk", "vdi", "parallels"):
        whole = converted(work, kind)
        # The last cluster of this disk is not full, which is no damage.
        assert lamella.read(imported(lamella, kind, whole), 2 * MIB) == NOISE, kind
        (work / "source").write_bytes(whole[: 2 * MIB])
        message = refuses_import(lamella, "source")
        assert "it is truncated" in message or (kind == "qed" and "qemu-img" in message), kind


def test_text_in_place_of_an_image_is_refused(lamella, work):
    for kind, text in (
        ("mtree", b"#mtree\n./name type=file contents=tree/name\n"),
        ("web page", b"<!DOCTYPE html>\n<title>Not found</title>\n"),
        ("XML", b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>'),
        ("Git LFS", b"version https://git-lfs.github.com/spec/v1\nsize 1048576\n"),
    ):
        (work / "source").write_bytes(text)
        assert kind in refuses_import(lamella, "source")
    assert lamella.read(imported(lamella, "a", text, "--format", "raw"), len(text)) == text


def test_an_archive_around_an_archive_asks_for_the_format(lamella, work):
    inner = gzipped(tar_of(entry("etc/name", NOISE[:4096])))
    (work / "source").write_bytes(zip_of(**{"app.tar.gz": inner, "SHA256SUMS": b"sums"}))
    assert "another archive, app.tar.gz" in refuses_import(lamella, "source")
    lamella("import", "source", "asked", "--format", "tar")
    assert cat(lamella, "asked", "/SHA256SUMS") == "sums"
    project = tar_of(entry("name", b"project"), entry("data", NOISE), entry("vendor.tgz", inner))
    assert cat(lamella, imported(lamella, "project", project)) == "project"


def test_an_unclear_source_asks_for_the_format(lamella, work, raw):
    layout_of(work / "oci", UPPER)
    tool("/usr/bin/python3", "-m", "zipfile", "-c", "oci.zip", "oci", cwd=work)
    with_kernel = tar_of(entry("vmlinux", NOISE), entry("rootfs.ext4", raw))
    two = tar_of(entry("a.img", raw), entry("b.img", raw))
    iso = bytes(32769) + b"CD001" + bytes(4090)
    for data in (
        gzipped(NOISE),
        b"LRZI" + NOISE,
        b"MZ" + NOISE[:1000] + b"7z\xbc\xaf\x27\x1c\0" + NOISE,
        with_kernel,
        two,
        tar_of(entry("noise.img", NOISE)),
        (work / "oci.zip").read_bytes(),
        iso,
    ):
        (work / "source").write_bytes(data)
        assert "--format" in refuses_import(lamella, "source")
    assert (
        lamella.read(imported(lamella, "a", gzipped(NOISE), "--format", "disk"), 2 * MIB) == NOISE
    )
    assert cat(lamella, imported(lamella, "b", with_kernel, "--format", "disk")) == "disk"
    assert lamella.read(imported(lamella, "c", iso, "--format", "raw"), len(iso)) == iso
    imported(lamella, "d", two, "--format", "tar")
    assert "several disks" in refuses_import(lamella, "source", "--format", "disk")
    # A root that has a disk image among its files is still a root.
    imported(lamella, "e", gzipped(tar_of(entry("initrd.img", raw), entry("etc/name", b"root"))))
    assert cat(lamella, "e", "/etc/name") == "root"


def test_every_dialect_of_archive_is_an_archive(lamella, work):
    (work / "tree").mkdir()
    (work / "tree/café").write_text("text")
    os.link(work / "tree/café", work / "tree/linked")

    def made_by(command):
        return subprocess.check_output(command, shell=True, cwd=work / "tree")

    tar = made_by("tar c .")
    forms = {
        "v7": made_by("tar c --format=v7 ."),
        "v7-gz": made_by("tar cz --format=v7 ."),
        "labelled": made_by("tar c -V label ."),
        "lz4": piped(tar, "lz4"),
        "lzma": piped(tar, "xz", "-1", "--format=lzma"),
        "base64": b"begin-base64 644 root.tar\n" + base64.encodebytes(tar) + b"====\n",
        "twice": gzipped(gzipped(tar)),
        "long": piped(tar, "zstd", "--long=29"),
        "zip": zip_of(café=b"text", linked=b"text"),
        "self-extracting": b"MZ" + NOISE + zip_of(café=b"text", linked=b"text"),
    }
    seven = made_by("cmake -E tar cf ../7z --format=7zip . && cat ../7z")
    forms |= {"7z": seven, "self-extracting-7z": b"\x7fELF" + NOISE[:200_000] + seven}
    forms |= {kind: made_by(f"find . | cpio --quiet -oH {kind}") for kind in ("newc", "odc", "bin")}
    for name, data in forms.items():
        imported(lamella, name, data, "--size", "8M")
        assert cat(lamella, name, "/café") == cat(lamella, name, "/linked") == "text", name
    (work / "source").write_bytes(forms["newc"] * 2)
    assert "more follows" in refuses_import(lamella, "source")
    layout_of(work / "oci", UPPER, compress=lambda tar: piped(tar, "zstd", "--long=29"))
    lamella("import", "oci", "long-layer")
    assert cat(lamella, "long-layer") == "upper"


def json_entry(name, value):
    return entry(name, json.dumps(value).encode())


def test_an_archive_of_docker_1_9_is_an_image(lamella):
    lower, upper = "b" * 64, "a" * 64
    facts = {"os": "linux", "architecture": "amd64", "config": {"Cmd": ["serve"]}}
    members = [
        json_entry(f"{upper}/json", facts | {"id": upper, "parent": lower}),
        entry(f"{upper}/layer.tar", UPPER),
        json_entry(f"{lower}/json", {"id": lower}),
        entry(f"{lower}/layer.tar", LOWER),
    ]
    tags = json_entry("repositories", {"app": {"1": upper, "base": lower}})
    imported(lamella, "by-id", tar_of(*members), "--platform", "linux/amd64")
    assert (cat(lamella, "by-id"), cat(lamella, "by-id", "/lower")) == ("upper", "lower")
    assert lamella("inspect", "by-id")["config"] == {"Cmd": ["serve"]}
    assert (
        cat(lamella, imported(lamella, "base", tar_of(*members, tags), "--tag", "app:base"))
        == "lower"
    )
    assert "several images: app:1, app:base" in refuses_import(lamella, "source")


def test_an_archive_of_docker_25_is_an_image(lamella, work):
    layout = Layout(work / "saved")
    arm = layout.image(LOWER, architecture="arm64")
    layout.image(LOWER, UPPER)
    paths = [
        str(layout.file_of(one).relative_to(layout.path)) for one in (layout.config, *layout.layers)
    ]
    (layout.path / "manifest.json").write_text(
        json.dumps([{"Config": paths[0], "Layers": paths[1:]}])
    )

    def archive(*words):
        return subprocess.check_output(["tar", "c", *words], cwd=work)

    # An image that is saved by its id may be missing from the index.
    (layout.path / "index.json").write_text('{"schemaVersion": 2, "manifests": null}')
    imported(lamella, "by-id", archive("-C", "saved", "."), "--platform", "linux/amd64")
    # The index may also have more platforms than manifest.json has.
    layout.tag(layout.index(arm64=arm))
    imported(lamella, "arm", archive("-C", "saved", "."), "--platform", "linux/arm64")
    imported(lamella, "wrapped", gzipped(archive("saved")))
    (layout.path / "oci-layout").unlink()
    (layout.path / "repositories").write_text("{}")
    lamella("import", "saved", "unpacked")
    found = [cat(lamella, ref) for ref in ("by-id", "arm", "wrapped", "unpacked")]
    assert found == ["upper", "lower", "upper", "upper"]


def test_work_follows_the_size_of_the_input(lamella, work):
    chain = [directory("d")]
    chain += [symlink(f"l{i}", "d/../" * 800 + (f"l{i + 1}" if i < 38 else "d")) for i in range(39)]
    files = [entry(f"l0/{i}", b"x") for i in range(2000)]
    # Where a path leads must change with its links.
    moved = [symlink("l0", "e"), entry("l0/1", b"moved"), directory("l0"), entry("l0/1", b"own")]
    imported(lamella, "img", tar_of(*chain, *files, *moved))
    assert [file_in(lamella, "img", f"/{name}/1") for name in ("d", "e", "l0")] == [
        "x",
        "moved",
        "own",
    ]

    sparse = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": "1"}
    for cause, members in (
        ("symbolic links", chain + [entry(f"l{i % 2}/f") for i in range(2000)]),
        ("unpack it first", [entry(f"{i}/" + "d/" * 1000 + "f") for i in range(1000)]),
        ("header", [entry("f", b"3000000\n" + b"0\n0\n" * 3_000_000, pax_headers=sparse)]),
    ):
        (work / "bomb").write_bytes(piped(tar_of(*members), "zstd"))
        assert cause in refuses_import(lamella, "bomb")


def test_the_root_needs_no_tmpfile(lamella, work, raw):
    lamella.run("status", preexec_fn=forbidding_tmpfile())
    assert cat(lamella, imported(lamella, "img", gzipped(converted(work, "qcow2")))) == "disk"
