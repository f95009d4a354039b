"""What a volume starts as, what a pod finds in it, and requests that are wrong."""

import os
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from cluster import BLOCK, FILES, creation
from containers import entry, layout_of, tar_of
from driver import GIB, MIB, TIB
from registries import docker_registry, push


def usage_of(node, volume):
    found = node("NodeGetVolumeStats", volume_id=volume.id, volume_path=node.target(volume))
    return {name: int(found["usage"][0][name]) for name in ("total", "used")}


def test_a_class_gives_an_image_a_tenant_and_limits(cluster, work):
    (first, second), controller = cluster.nodes, cluster.controller
    with docker_registry(work / "registry") as host:
        push(layout_of(work / "layout", tar_of(entry("hello", b"from the image"))), f"{host}/app")
        wanted = {"image": f"docker://{host}/app", "plainHttp": "true", "tenant": "acme"}
        wrong = creation("wrong", 4 * GIB, **wanted | {"image": f"docker://{host}/other"})
        assert "other" in controller.refuses("InvalidArgument", "CreateVolume", **wrong)
        controller.create("one", 4 * GIB, **wanted)
    # The registry has gone, and is not needed again.
    limits = {"hostBytes": "1Gi", "bytesPerSecond": "500M", "requestsPerSecond": "90000"}
    volume = second.create("two", 8 * GIB, **wanted, **limits, snapshotEvery="1h30m", keepDaily="7")
    assert (first.mount(volume) / "hello").read_text() == "from the image"
    assert usage_of(first, volume)["total"] > 7 * GIB
    disk = first.lamella("inspect", volume.id)
    assert disk["tenant"] == "acme"
    assert disk["limits"].items() >= {"host_bytes": GIB, "bytes_per_second": 500_000_000}.items()
    assert disk["limits"]["requests_per_second"] == 90000
    schedule = first.lamella("schedule", volume.id)
    assert (schedule["every_ms"], schedule["keep"]) == (5_400_000, {"daily": 7})
    assert schedule["expires"] is None

    (work / "tree").mkdir()
    (work / "tree/hello").write_text("from Lamella")
    first.lamella("import", work / "tree", "base", "--size", "64M")
    request = creation("three", image="base")
    assert "lamella push base" in controller.refuses("InvalidArgument", "CreateVolume", **request)
    first.lamella("push", "base")
    volume = controller.create("three", image="base")
    assert (second.mount(volume) / "hello").read_text() == "from Lamella"
    controller("DeleteVolume", volume_id="base")
    assert "base" in cluster.stored()


def test_a_clone_may_ask_for_the_same_decimal_size_as_its_source(cluster):
    controller = cluster.controller
    volume = controller.create("one", 10**9)
    for name, source in (("clone", volume), ("restored", controller.snapshot(volume, "early"))):
        assert controller.create(name, 10**9, source=source).size == volume.size == 1_000_001_536


def test_a_claim_may_be_smaller_than_the_default_size_of_a_container_image(cluster, work):
    (first, second), content = cluster.nodes, os.urandom(20 * MIB)
    with docker_registry(work / "registry") as host:
        push(layout_of(work / "layout", tar_of(entry("file", content))), f"{host}/app")
        wanted = {"image": f"docker://{host}/app", "plainHttp": "true"}
        assert first.create("one", GIB, **wanted).size == GIB
        before = cluster.stored()
        refusal = first.refuses("OutOfRange", "CreateVolume", **creation("v", 23 * MIB, **wanted))
        assert "fit in 23 MiB" in refusal and "--size" not in refusal and cluster.stored() == before
        assert first.create("decimal", 10**8, **wanted).size == 100_003_840
        capped = creation("capped", **wanted) | {"capacity_range": {"limit_bytes": 1900 * MIB + 1}}
        assert int(first("CreateVolume", **capped)["volume"]["capacity_bytes"]) == 1900 * MIB
    # What is far too small is refused without the registry.
    first.refuses("OutOfRange", "CreateVolume", **creation("v", 16 * MIB, **wanted))
    volume = second.create("two", GIB, **wanted)
    assert (second.mount(volume) / "file").read_bytes() == content
    assert 0.9 * GIB < usage_of(second, volume)["total"] < GIB


@pytest.mark.parametrize("capability", [FILES, BLOCK], ids=["files", "block"])
def test_a_volume_grows_with_few_rights_and_can_be_shared_read_only(cluster, capability):
    (first, second), controller = cluster.nodes, cluster.controller
    first.kill()
    first.start("setpriv", "--bounding-set", "-sys_resource")
    volume = controller.create("grows", capability=capability)
    writable, read_only = first.mount(volume), first.mount(volume, "reader", readonly=True)
    if capability is FILES:
        writable, read_only = writable / "file", read_only / "file"
    before = usage_of(first, volume)
    with writable.open("wb") as file:
        file.write(b"x" * 8 * MIB)
        os.fsync(file.fileno())
    if capability is FILES:
        assert usage_of(first, volume)["used"] >= before["used"] + 8 * MIB
    with read_only.open("rb") as file:
        assert file.read(3) == b"xxx"
    with pytest.raises(OSError), read_only.open("r+b", buffering=0) as file:
        file.write(b"y")
    publish = first.stage_request(volume) | {"target_path": first.target(volume, "reader")}
    first.refuses("AlreadyExists", "NodePublishVolume", **publish)
    first.unpublish(volume, "reader")

    larger = {"volume_id": volume.id, "capacity_range": {"required_bytes": 10 * GIB}}
    assert controller("ControllerExpandVolume", **larger)["node_expansion_required"]
    grown = first.attempt("NodeExpandVolume", **larger, volume_path=first.target(volume))
    assert before["total"] <= 64 * MIB
    if capability is BLOCK:
        assert (grown["code"], usage_of(first, volume)["total"]) == ("OK", 10 * GIB)
    else:
        assert grown["code"] == "FailedPrecondition" and "next starts" in grown["message"]

    for method, request in [
        ("NodeUnstageVolume", first.staging(volume)),
        ("DeleteVolume", {"volume_id": volume.id}),
        ("NodeStageVolume", first.stage_request(volume) | {"staging_target_path": first.place}),
    ]:
        first.refuses("FailedPrecondition", method, **request)
    smaller = {"volume_id": volume.id, "capacity_range": {"limit_bytes": GIB}}
    first.refuses("OutOfRange", "NodeExpandVolume", **smaller, volume_path=first.target(volume))
    first.unmount(volume)
    second.mount(volume)
    assert usage_of(second, volume)["total"] > 9 * GIB
    second.unmount(volume)
    controller("DeleteVolume", volume_id=volume.id)
    cluster.assert_empty()


@pytest.mark.whole_root
def test_a_mounted_ext4_grows_and_the_file_under_it_caches_nothing(cluster):
    node = cluster.nodes[0]
    volume = node.create("direct")
    top = node.mount(volume)
    larger = {"volume_id": volume.id, "capacity_range": {"required_bytes": 2 * GIB}}
    node("NodeExpandVolume", **larger, volume_path=top)
    assert usage_of(node, volume)["total"] > 1.8 * GIB
    device = os.stat(top).st_dev
    settings = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    assert (settings / "loop/dio").read_text() == "1\n"


def test_a_volume_for_both_modes_has_an_ext4(cluster):
    node = cluster.nodes[0]
    node("CreateVolume", **creation("both") | {"volume_capabilities": [BLOCK, FILES]})
    assert os.listdir(node.mount(node.create("both"))) == ["lost+found"]


def test_a_volume_at_its_limit_can_still_be_unmounted(cluster):
    first, second = cluster.nodes
    volume = first.create("full", hostBytes="1Mi")
    (first.mount(volume) / "file").write_bytes(b"x" * 8 * MIB)
    first.unmount(volume)
    volume.context.clear()
    assert (second.mount(volume) / "file").read_bytes() == b"x" * 8 * MIB


def test_wrong_requests_name_their_cause_and_leave_nothing(cluster):
    node, controller = cluster.nodes[0], cluster.controller
    volume = controller.create("source", 128 * MIB, tenant="acme")
    snapshot = controller.snapshot(volume, "early")
    shared = FILES | {"access_mode": {"mode": "MULTI_NODE_MULTI_WRITER"}}
    for code, cause, request in [
        ("InvalidArgument", "'snapshotevery' is unknown", creation("v", snapshotevery="1m")),
        ("InvalidArgument", "hostBytes is 'lots'", creation("v", hostBytes="lots")),
        ("InvalidArgument", "hostBytes is '15EB'", creation("v", hostBytes="15EB")),
        ("InvalidArgument", "64Ki", creation("v", bytesPerSecond="100")),
        ("InvalidArgument", "snapshotEvery is '5'", creation("v", snapshotEvery="5")),
        ("InvalidArgument", "keepLast is '-1'", creation("v", keepLast="-1")),
        ("InvalidArgument", "image is '/etc'", creation("v", image="/etc")),
        ("InvalidArgument", "is a disk", creation("v", image=volume.id)),
        ("InvalidArgument", "MULTI_NODE_MULTI_WRITER", creation("v", capability=shared)),
        ("InvalidArgument", "xfs", creation("v", capability=FILES | {"mount": {"fs_type": "xfs"}})),
        ("InvalidArgument", "acme", creation("v", 128 * MIB, source=snapshot, tenant="other")),
        ("OutOfRange", "128 MiB", creation("v", 64 * MIB, source=snapshot)),
        ("OutOfRange", "128 MiB", creation("v", 64 * MIB, source=volume)),
        ("OutOfRange", "16 TiB", creation("v", 17 * TIB)),
        ("NotFound", "csi-source@never", creation("v", source="csi-source@never")),
        ("AlreadyExists", "128 MiB", creation("source", GIB)),
    ]:
        assert cause in controller.refuses(code, "CreateVolume", **request)
    assert cluster.stored() == [volume.id, snapshot]

    stage = node.stage_request(volume)
    stage["volume_capability"] = FILES | {"mount": {"mount_flags": ["nonsense"]}}
    assert "mount options" in node.refuses("FailedPrecondition", "NodeStageVolume", **stage)
    assert cluster.mounts() == []

    controller("DeleteVolume", volume_id=volume.id)
    assert snapshot in controller.refuses("AlreadyExists", "CreateVolume", **creation("source"))
    controller("DeleteSnapshot", snapshot_id=snapshot)
    controller("DeleteVolume", volume_id=controller.create("source").id)
    controller("DeleteVolume", volume_id=controller.create("Données / 数据 @ 1").id)
    cluster.assert_empty()


def test_a_repeated_creation_must_name_the_same_source(cluster):
    first, second = cluster.nodes
    volume = first.create("source")
    sources = [None, volume, first.snapshot(volume, "a"), first.snapshot(volume, "b")]
    for source in sources:
        made = first.create("v", source=source)
        assert second.create("v", source=source) == made
        others = [creation("v", source=other) for other in sources if other != source]
        for request in [*others, creation("v", image="base")]:
            assert made.id in second.refuses("AlreadyExists", "CreateVolume", **request)
        assert f"'{made.id}' needs no take-over" in second.take_over("v").stdout
        # A name that looks like an id is a volume of its own.
        alike = second.create(made.id.removeprefix("csi-") + ".from-0")
        assert first.create("v", source=source) == made != alike
        for one in (made, alike):
            second("DeleteVolume", volume_id=one.id)
    assert cluster.stored() == [volume.id, *sources[2:]]


def fetch(node, path):
    try:
        with build_opener(ProxyHandler({})).open(f"http://{node.http}/{path}") as response:
            return response.status, response.read().decode()
    except OSError as error:
        return error.code, error.read().decode()


def test_probes_and_metrics_and_a_missing_store(cluster):
    node = cluster.nodes[0]
    node("Probe")
    assert fetch(node, "readyz")[0] == 200
    assert "lamella_free_bytes" in fetch(node, "metrics/daemon")[1]

    for one in cluster.nodes:
        one.lamella("store", "unset")
    for method, request in [
        ("CreateVolume", creation("v")),
        ("DeleteVolume", {"volume_id": "csi-v"}),
        ("CreateSnapshot", {"name": "s", "source_volume_id": "csi-v"}),
    ]:
        for driver in (node, cluster.controller):
            assert "has no store" in driver.refuses("FailedPrecondition", method, **request)
    assert node.lamella.names() == []
    assert (fetch(node, "readyz")[0], fetch(node, "healthz")[0]) == (503, 200)
    counted = 'lamella_csi_call_seconds_count{code="FailedPrecondition",method="CreateVolume"} 1'
    assert counted in fetch(node, "metrics")[1]

    node.lamella("shutdown")
    assert "does not answer" in node.refuses("Unavailable", "CreateVolume", **creation("v"))
