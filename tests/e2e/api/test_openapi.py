"""The OpenAPI file against the daemon. Api checks each answer's form, in other tests too."""

import re

import api_contract
import pytest
from api_driver import IN_BACKGROUND
from guests import busybox_tree
from mounting import needs_fuse

OF_GUESTS = {"run", "start", "exec", "stop", "checkpoint", "restore", "pause", "resume"}
OF_GUESTS |= {"commands/start", "commands/wait", "commands/kill"}
OF_MOUNTS = {"mount", "umount"}


def posts(names):
    return {("POST", f"/v1/{name}") for name in names}


def parameters_of(operation, place):
    return {one["name"] for one in operation.get("parameters", []) if one["in"] == place}


def test_the_file_is_served_and_has_the_daemons_routes(api):
    assert api.request("GET", "openapi.yaml").body == api_contract.FILE.read_bytes()
    described = {
        route: (
            parameters_of(one, "query"),
            parameters_of(one, "header"),
            "202" in one["responses"],
        )
        for route, one in api_contract.operations().items()
    }
    headers = {"long": "Prefer", "retryable": "Idempotency-Key"}
    assert described == {
        (one["method"], one["path"]): (
            set(one["parameters"].split()),
            {header for trait, header in headers.items() if one[trait]},
            one["long"],
        )
        for one in api.get("routes")
    }


def test_the_file_has_the_fields_that_each_route_takes(api):
    for method, path in api_contract.operations():
        if method == "POST":
            answer = api.request(method, path.removeprefix("/v1/"), {"?": 1})
            taken = re.search(r"it takes (.*?)\)", answer.json["error"]["message"])[1]
            described = api_contract.request_schema((method, path)).get("properties", ["none"])
            assert set(taken.split(", ")) == set(described), path


def tour_disks_and_files(api, work):
    (work / "tree").mkdir()
    (work / "tree" / "file").write_text("text")
    api.post("import", source=str(work / "tree"), name="image", size_bytes=16 << 20)
    api.post("create", **{"names": ["d"], "from": "image", "labels": {"k": "v"}})
    api.post("snapshot", names=["d@one"])
    api.post("copy-in", source=str(work / "tree"), ref="d", path_hex="2fff")
    api.post("copy-out", ref="d", path="/file", destination=str(work / "copy"))
    assert b"text" in api.request("POST", "cat", {"ref": "d", "path": "/file"}).body
    api.post("list-files", ref="d", path="/")
    for files in (False, True):
        api.post("diff", **{"from": "image", "to": "d", "files": files})
    for kind in ("raw", "tar"):
        api.post("export", ref="d", path=str(work / "out"), format=kind)
    for dry_run in (True, False):
        api.post("rollback", name="d@one", dry_run=dry_run)
    api.post("resize", name="d", size_bytes=32 << 20, capacity_only=True)
    api.post("tag", ref="d", name="other")
    api.post("label", ref="other", set={"k": "v"})
    api.post("limit", name="d", requests_per_second=1000)
    api.post("flatten", ref="d")
    api.post("attach", ref="d", transport="nbd", path=str(work / "d.sock"))


def tour_retention(api):
    api.post("schedule", disk="d", every_ms=3600000, keep={"last": 1, "within": "1d"})
    api.post("expire", disk="d", after_ms=3600000)
    api.post("forget", disk="d", keep={"last": 1}, dry_run=True)


def tour_store(api, work, dead_host):
    api.post("store/set", location=str(work / "store"))
    api.post("push", ref="image")
    api.post("snapshot", names=["d@two"])
    api.post("await", names=["d@two"])
    api.post("remove", names=["image"])
    api.post("pull", name="image")
    for store in (False, True):
        api.post("verify", store=store)
        api.post("gc", store=store)
    api.post("store/forget-host", host=dead_host)
    api.post("store/remove", names=["d@two"])
    api.post("push", ref="d")
    api.post("create", names=["moved", "gone"], size_bytes=1, tenant="t")
    api.post("hand-over", disk="moved")
    api.post("purge", tenant="t", dry_run=True)
    api.post("recover")
    api.post("promote")


def test_every_route_answers_as_the_file_says(api, fleet, work):
    tour_disks_and_files(api, work)
    tour_retention(api)
    other = fleet.host()
    other("import", work / "tree", "theirs", "--size", "16M")
    other("push", "theirs")
    dead_host = other("status")["store"]["host"]
    other("shutdown")
    tour_store(api, work, dead_host)
    job = api.request("POST", "gc", {}, IN_BACKGROUND).json
    api.post(f"jobs/{job['id']}/cancel")
    for method, path in api_contract.operations():
        target = path.removeprefix("/v1/").format(ref="d", name="d", id=job["id"])
        assert method != "GET" or api.request(method, target).status == 200
    api.post("detach", name="d")
    api.post("store/unset")
    api.post("shutdown")
    public = {route for route, one in api_contract.operations().items() if "x-internal" not in one}
    assert public - api.succeeded == posts(OF_GUESTS | OF_MOUNTS)


@needs_fuse
def test_the_routes_of_mounts_answer_as_the_file_says(lamella, api, work):
    (work / "tree").mkdir()
    lamella("import", work / "tree", "image", "--size", "16M")
    api.post("mount", ref="image", path=str(work / "mounted"))
    api.get("status")
    api.post("umount", path=str(work / "mounted"))
    assert api.succeeded >= posts(OF_MOUNTS)


@pytest.mark.guest
def test_the_routes_of_guests_answer_as_the_file_says(lamella, api, work):
    lamella("import", busybox_tree(work / "tree"), "image")
    lamella("fork", "image", "d")
    machine = {"vmm": "qemu", "memory_bytes": 128 << 20, "network": False}
    api.post("start", ref="d", **machine)
    api.post("exec", name="d", command=["printf", "\\377"])
    api.post("commands/start", name="d", id="c", command=["sleep", "1000"])
    api.post("commands/kill", name="d", id="c")
    api.post("commands/wait", name="d", id="c")
    api.get("refs/d/commands")
    api.post("checkpoint", name="d@warm", stop=True, labels={"k": "v"})
    assert api.get("refs/d@warm")["labels"] == {"k": "v"}
    api.post("restore", ref="d@warm", names=["e"])
    api.post("pause", name="e")
    api.post("resume", name="e")
    api.get("status")
    api.post("stop", name="e")
    api.post("run", ref="image", command=["true"], **machine)
    assert api.succeeded >= posts(OF_GUESTS)
