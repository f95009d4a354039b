"""`tag` with settings, and `export --format oci`."""

import json

import pytest
from containers import entry, layout_of, tar_of
from driver import tool


@pytest.fixture
def base(lamella):
    (lamella.work / "tree/etc").mkdir(parents=True)
    (lamella.work / "tree/etc/motd").write_text("hello\n")
    lamella("import", "tree", "plain", "--size", "16M")
    flags = ["-e", "A=1", "-e", "B=2", "--user", "7:8", "--workdir", "/srv", "--cmd", "serve -p 80"]
    lamella("tag", "plain", "base", *flags)
    return {
        "Env": ["A=1", "B=2"],
        "User": "7:8",
        "WorkingDir": "/srv",
        "Cmd": ["serve", "-p", "80"],
    }


def config_of(lamella, ref):
    return lamella("inspect", ref)["config"]


def test_tag_changes_only_the_new_images_settings(lamella, base):
    lamella("fork", "base", "disk")
    lamella("tag", "disk", "next", "-e", "A=3", "-w", "app", "--entrypoint", '["tini", "a b"]')
    lamella("tag", "next", "last", "--cmd", "echo $A && true")
    lamella("gc")
    changed = {"Env": ["A=3", "B=2"], "WorkingDir": "/srv/app", "Entrypoint": ["tini", "a b"]}
    changed["User"] = "7:8"
    assert config_of(lamella, "next") == changed
    assert config_of(lamella, "last") == changed | {"Cmd": ["/bin/sh", "-c", "echo $A && true"]}
    assert config_of(lamella, "disk") == config_of(lamella, "base") == base
    assert config_of(lamella, "plain") is None
    lamella("tag", "base", "other", "--workdir", "", "--cmd", '[ "a", "b c" ]')
    assert config_of(lamella, "other") == {"Env": base["Env"], "User": "7:8", "Cmd": ["a", "b c"]}
    assert "JSON list" in lamella.refuses("tag", "base", "bad", "--cmd", '["a", 1]')
    assert "no name" in lamella.refuses("tag", "base", "bad", "-e", "=1")
    assert "bad" not in lamella.names()


def test_other_tools_and_import_accept_an_exported_image(lamella, base):
    work = lamella.work
    lamella("export", "plain", "layout", "--format", "oci")
    tool("umoci", "tag", "--image", "layout:latest", "earlier", cwd=work)
    for name, transport in {"layout": "oci", "image.tar": "oci-archive"}.items():
        lamella("export", "base", name, "--format", "oci")
        source = f"{transport}:{name}:latest"
        assert json.loads(tool("skopeo", "inspect", "--config", source, cwd=work))["config"] == base
        tool("skopeo", "--insecure-policy", "copy", source, f"dir:copy-{name}", cwd=work)
        lamella("import", name, f"from-{name}", "--tag", "latest")
        assert config_of(lamella, f"from-{name}") == base
        assert lamella.run("cat", f"from-{name}:/etc/motd").stdout == "hello\n"
    # Debian 13's skopeo needs these, unless it runs as root.
    assert tool("tar", "tf", work / "image.tar").split()[:2] == ["blobs/", "blobs/sha256/"]
    assert sorted(tool("umoci", "ls", "--layout", work / "layout").split()) == ["earlier", "latest"]
    tool("umoci", "unpack", "--rootless", "--image", "layout", "bundle", cwd=work)
    assert (work / "bundle/rootfs/etc/motd").read_text() == "hello\n"


def test_an_exported_image_keeps_its_architecture(lamella):
    layout_of(lamella.work / "foreign", tar_of(entry("file")), architecture="arm64")
    lamella("import", "foreign", "image", "--platform", "linux/arm64")
    lamella("tag", "image", "tagged", "--user", "7")
    lamella("export", "tagged", "layout", "--format", "oci")
    found = json.loads(tool("skopeo", "inspect", "--config", "oci:layout", cwd=lamella.work))
    assert (found["architecture"], found["config"]) == ("arm64", {"User": "7"})


def test_a_failed_export_of_an_image_changes_nothing(lamella, base):
    assert "not an OCI layout" in lamella.refuses("export", "base", "tree", "--format", "oci")
    assert [path.name for path in (lamella.work / "tree").iterdir()] == ["etc"]
    lamella("create", "blank", "--size", "16M")
    lamella.refuses("export", "blank", "layout", "--format", "oci")
    assert not (lamella.work / "layout").exists()
