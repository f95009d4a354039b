"""Several hosts around one bucket of a real S3 server, through the command line."""

import random
import ssl
import time
from contextlib import ExitStack
from pathlib import Path

import nbd
import pytest
from driver import KIB, MIB, Lamella, connected, kill, tool, wait_until
from fleet import standbys
from guests import PATIENCE, debian_tree, run_words
from stores import KEY_ID, SECRET, Proxy, needs_minio

DATA = random.Random(1).randbytes(24 * MIB)
BLOCK = 4 * KIB
WITHOUT_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


@pytest.fixture
def host(work, proxy):
    """Makes roots that use the bucket through the proxy. `store set` starts each one's daemon."""
    with ExitStack() as hosts:

        def make(name, *flags, **changes):
            (work / name).mkdir()
            root = Lamella(work / name)
            hosts.callback(root.close)
            set_store(root, proxy, *flags, **changes)
            return root

        yield make


def set_store(root, proxy, *flags, **changes):
    done = root.run("store", "set", proxy.bucket.url, *flags, env=proxy.environment(**changes))
    assert done.returncode == 0, done.stderr


def publish(root, data=DATA):
    root("create", "disk", "--size", "32M")
    root.write("disk", data)
    root("snapshot", "disk@one", "--wait", "store")


def remote_names(root):
    return [entry["name"] for entry in root("ls", "--remote")]


def is_pack_upload(request):
    return request.method == "PUT" and request.uploaded > MIB


def await_reply(handle, cookie):
    """Raises if the request failed."""
    while not handle.aio_command_completed(cookie):
        handle.poll(-1)


def test_a_second_host_fetches_only_what_it_reads(host, proxy):
    first, second = host("a"), host("b")
    first("create", "disk", "--size", "32M", "--local")
    first.write("disk", DATA)
    first("snapshot", "disk@one")
    assert remote_names(second) == []
    first("push", "disk@one")
    assert remote_names(second) == ["disk@one"]
    assert len(DATA) < sum(proxy.bucket.sizes().values()) < 1.02 * len(DATA)

    proxy.requests.clear()
    second("pull", "disk@one")
    second("create", "copy", "--from", "disk@one")
    assert second.read("copy", BLOCK, 9 * MIB) == DATA[9 * MIB :][:BLOCK]
    assert BLOCK <= proxy.downloaded() < len(DATA) / 10

    second("pull", "disk@one", "--full")
    assert proxy.downloaded() < 1.1 * len(DATA)
    with proxy.being("down"):
        assert second.read("copy", len(DATA) + BLOCK) == DATA + bytes(BLOCK)


@needs_minio
@pytest.mark.parametrize("variable", WITHOUT_KEYS)
def test_store_set_refuses_wrong_keys(lamella, bucket, variable):
    env = bucket.environment(**{variable: "mistaken"})
    message = lamella.refuses("store", "set", bucket.url, env=env)
    assert "refuses the credentials" in message
    assert SECRET not in message and "mistaken" not in message
    assert bucket.sizes() == {}


def test_store_set_refuses_what_cannot_work(lamella, bucket):
    def refusal(url=bucket.url, **changes):
        message = lamella.refuses("store", "set", url, env=bucket.environment(**changes))
        assert SECRET not in message
        return message

    assert "no S3 credentials" in refusal(**WITHOUT_KEYS)
    assert "no bucket 'another'" in refusal("s3://another/prefix")
    assert "not a plain URL" in refusal(AWS_ENDPOINT_URL=bucket.host)
    assert "no AWS profile 'work'" in refusal(AWS_PROFILE="work")
    assert "store set" in lamella.refuses("ls", "--remote")
    assert bucket.sizes() == {}


def test_a_certificate_needs_its_authority(lamella, bucket, work):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = "-keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1"
    tool("openssl", *request.split(), *files.split(), cwd=work)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(work / "cert.pem", work / "key.pem")
    proxy = Proxy(bucket)
    proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
    endpoint = {"AWS_ENDPOINT_URL": f"https://127.0.0.1:{proxy.server_port}"}
    with proxy.serving():
        message = lamella.refuses("store", "set", bucket.url, env=bucket.environment(**endpoint))
        assert "certificate is not trusted" in message
        assert proxy.requests == []
        # The path is relative to the caller, and not to the daemon.
        set_store(lamella, proxy, AWS_CA_BUNDLE="cert.pem", **endpoint)
        publish(lamella, DATA[:MIB])
        assert remote_names(lamella) == ["disk@one"]


def test_credentials_reach_no_file_and_no_worker(host, proxy):
    first, second = host("a"), host("b", "--deadline", "3")
    publish(first, DATA[:MIB])
    second("pull", "disk@one")
    second("create", "copy", "--from", "disk@one")
    with second.opened("copy") as handle:
        with proxy.being("failing"), pytest.raises(nbd.Error):
            handle.pread(BLOCK, 0)
        worker = Path("/proc", str(second("inspect", "copy")["worker_pid"]))
        seen = {name: (worker / name).read_bytes() for name in ("environ", "cmdline")}
        seen["status"] = str(second("status")).encode()
    for root in (first, second):
        seen |= {path: path.read_bytes() for path in root.root.rglob("*") if path.is_file()}
    seen |= {key: proxy.bucket.read(key) for key in proxy.bucket.sizes()}

    assert b"503" in seen[second.root / "daemon.log"]
    for secret in (SECRET, KEY_ID):
        assert [place for place, content in seen.items() if secret.encode() in content] == []


@pytest.mark.parametrize("fault", ["down", "stalled"])
def test_only_misses_suffer_from_an_outage(host, proxy, fault):
    first, second = host("a"), host("b", "--deadline", "3")
    publish(first, DATA[: 8 * MIB])
    second("pull", "disk@one")
    second("create", "copy", "--from", "disk@one")
    with second.opened("copy") as handle:
        assert handle.pread(BLOCK, 0) == DATA[:BLOCK]
        with proxy.being(fault):
            start = time.monotonic()
            with pytest.raises(nbd.Error, match="Input/output error"):
                handle.pread(BLOCK, 7 * MIB)
            assert time.monotonic() - start >= 3

            handle.pwrite(b"w" * BLOCK, 6 * MIB)
            handle.flush()
            assert handle.pread(BLOCK, 0) == DATA[:BLOCK]
            second("snapshot", "copy@during")
            second.refuses("push", "copy@during", "--timeout", "1")
        assert handle.pread(BLOCK, 7 * MIB) == DATA[7 * MIB :][:BLOCK]

    wait_until(lambda: "copy@during" in remote_names(first), 120)
    first("pull", "copy@during")
    assert first.read("copy@during", 2 * BLOCK, 6 * MIB) == (
        b"w" * BLOCK + DATA[6 * MIB + BLOCK :][:BLOCK]
    )


def test_a_waiting_miss_delays_nothing_else_and_is_served_in_the_end(host, proxy):
    first, second = host("a"), host("b", "--deadline", "600")
    publish(first, DATA[: 8 * MIB])
    second("pull", "disk@one")
    second("create", "copy", "--from", "disk@one")
    with connected(second.attach_nbd("copy")) as handle:
        assert handle.pread(BLOCK, 0) == DATA[:BLOCK]
        with proxy.being("stalled"):
            proxy.requests.clear()
            buffer = nbd.Buffer(BLOCK)
            miss = handle.aio_pread(buffer, 7 * MIB)
            wait_until(lambda: any(request.method == "GET" for request in proxy.requests))

            handle.pwrite(b"w" * BLOCK, 6 * MIB)
            handle.flush()
            second("snapshot", "copy@during")
            assert handle.pread(BLOCK, 6 * MIB) == b"w" * BLOCK
            assert handle.pread(BLOCK, 0) == DATA[:BLOCK]
            assert not handle.aio_command_completed(miss)
            proxy.delay = 0.2
        await_reply(handle, miss)
        assert buffer.to_bytearray() == DATA[7 * MIB :][:BLOCK]


@pytest.mark.parametrize("credentials", ["file", "variables"])
def test_publishing_resumes_after_the_daemon_is_killed(host, proxy, credentials):
    keys = f"[default]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
    if credentials == "file":
        (proxy.bucket.home / "aws-credentials").write_text(keys)
    first, second = host("a", **(WITHOUT_KEYS if credentials == "file" else {})), host("b")
    first("create", "disk", "--size", "32M")
    first.write("disk", DATA)

    def uploads():
        return [request for request in proxy.requests if is_pack_upload(request)]

    with proxy.being("stalled", lambda one: is_pack_upload(one) and one is not uploads()[0]):
        first("snapshot", "disk@one")
        wait_until(lambda: len(uploads()) > 1 and uploads()[0].status == 200, 120)
        kill(first("status")["pid"])
    assert remote_names(second) == []

    if credentials == "file":
        first("status")
    else:
        wait_until(lambda: standbys(first) == [])  # It would pass the keys on.
        assert "store set" in first.refuses("ls", "--remote", env=proxy.environment(**WITHOUT_KEYS))
        set_store(first, proxy)
    wait_until(lambda: remote_names(second) == ["disk@one"], 120)
    second("pull", "disk@one")
    assert second.read("disk@one", len(DATA)) == DATA
    second("verify", "--store")


@pytest.mark.guest
def test_debian_boots_from_a_part_of_its_image_and_then_from_its_boot_pack(host, proxy):
    first = host("a")
    data_bytes = first("import", debian_tree(), "debian", "--root-owner")["changed_bytes"]
    first("push", "debian")
    version = (debian_tree() / "etc/debian_version").read_text()

    def boot(root):
        """Returns the requests from the pull until the guest has run its command."""
        proxy.requests.clear()
        root("pull", "debian")
        done = root.run(*run_words("debian", "cat /etc/debian_version"), timeout=PATIENCE)
        assert done.returncode == 0 and done.stdout == version, done.stderr
        return list(proxy.requests)

    stored = sum(proxy.bucket.sizes().values())
    cold = boot(host("b"))
    assert sum(request.downloaded for request in cold) < min(data_bytes, stored) / 3
    wait_until(lambda: any(key.endswith("boot") for key in proxy.bucket.sizes()), 120)

    packed = boot(host("c"))
    assert sum(request.downloaded for request in packed) < min(data_bytes, stored) / 3
    assert len(packed) <= 20 < len(cold), packed
