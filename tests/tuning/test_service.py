"""TuningService through a stock client, and the records that earlier versions wrote."""

import fcntl
import hashlib
import json
import os
import shutil

from google.protobuf import json_format

from tests.support import manual
from tests.support.daemon import SOURCE_DIR, kernel, wait_for
from tests.support.stock_client import refusal
from tests.support.users import as_other_user, needs_root
from tests.tuning.support import call


class Service:
    def __init__(self, client):
        self.client = client

    def ask(self, method, **fields):
        schema = self.client.schema
        request = json_format.ParseDict(fields, getattr(schema, f"{method}Request")())
        answer = self.client.call(f"kcd.v1.TuningService/{method}", request.SerializeToString())
        return getattr(schema, f"{method}Response").FromString(answer)

    def store(self, *records, publish=False):
        self.ask("StoreTuningRecords", records=list(records), publish=publish)

    def listed(self):
        return [(x.configuration, x.published) for x in self.ask("ListTuningRecords").records]


def record(name, **fields):
    key = hashlib.sha256(name.encode()).hexdigest()
    return {"key": key, "device": "a GPU", "configuration": name} | fields


def test_candidates_compile_side_by_side_and_equal_what_their_configurations_give(
    start_daemon, stand_in, schema
):
    daemon = start_daemon(*stand_in.flags, "--workers=3")
    daemon.wait_until_idle(3)
    before = len(stand_in.compiles())
    stand_in.order("hang")
    request = json_format.ParseDict({"request": kernel()}, schema.CompileCandidatesRequest())
    method = daemon.client.channel.unary_unary("/kcd.v1.TuningService/CompileCandidates")
    abandoned = method.future(request.SerializeToString())
    stand_in.wait_for_compile(before + 3)
    abandoned.cancel()
    wait_for(lambda: all(job.callers == 0 for job in daemon.status().jobs))
    daemon.kill()

    daemon = start_daemon()
    default, *others = Service(daemon.client).ask("CompileCandidates", request=kernel()).candidates
    assert default.artifact == daemon.compile(kernel()).artifact
    for other in others:
        assert other.artifact == daemon.compile(kernel(configuration=other.configuration)).artifact
    assert daemon.status().compiles == 1 + len(others) == 3


def test_the_manuals_configuration_changes_the_kernel(daemon, schema):
    request = json.loads(manual.example("tuning-and-bundles.md", '"configuration"')) | {
        "target": "sm_90a"
    }
    chosen, default = (
        schema.artifact(daemon.compile(request | changes))
        for changes in ({}, {"configuration": ""})
    )
    assert chosen.modules[0].key != default.modules[0].key


def test_a_wrong_call_is_refused_and_changes_nothing(daemon):
    service = Service(daemon.client)
    service.store(record("a"))
    for method, fields, words in [
        ("CompileCandidates", {}, "set `request`"),
        ("CompileCandidates", {"request": kernel(configuration="")}, "leave it out"),
        ("CompileCandidates", {"request": kernel(target="sm_1")}, "target"),
        ("StoreTuningRecords", {"records": [record("b"), record("c", key="../x")]}, "records[1]"),
        ("StoreTuningRecords", {"records": [record("b", device="")]}, "device"),
        ("StoreTuningRecords", {"records": [record("b" * 257)]}, "limit is 256"),
        ("StoreTuningRecords", {"records": [record("b", seconds="NaN")]}, "not a time"),
        ("StoreTuningRecords", {"records": [record("b")] * 2049}, "limit is 2048"),
    ]:
        assert words in refusal("INVALID_ARGUMENT", lambda m=method, f=fields: service.ask(m, **f))
    unknown = "kcd.v1.TuningService/StoreTuningRecords", b"\x78\x01"
    assert "field number 15" in refusal("INVALID_ARGUMENT", daemon.client.call, *unknown)
    assert service.listed() == [("a", False)]


def test_daemons_that_share_a_folder_keep_each_others_records_up_to_the_limit(start_daemon):
    one, other = (Service(start_daemon().client) for _ in range(2))
    one.store(record("oldest"))
    other.store(record("a"), publish=True)
    other.store(record("a", configuration="mine"))
    assert one.listed() == [("mine", False), ("oldest", False), ("a", True)]
    one.store(*(record(str(number)) for number in range(2047)))
    assert other.listed()[2047:] == [("mine", False), ("a", True)]


def test_a_caller_who_is_not_known_reads_what_is_published_and_stores_nothing(
    start_daemon, short_dir
):
    daemon = start_daemon(f"--listen=unix:{short_dir}/0.sock", "--listen=127.0.0.1:0")
    port = daemon.log.partition("127.0.0.1:")[2].split()[0]
    owner, stranger = Service(daemon.client), Service(daemon.connect(f"127.0.0.1:{port}"))
    owner.store(record("own"))
    owner.store(record("everyone's"), publish=True)
    assert stranger.listed() == [("everyone's", True)]
    assert "unix socket" in refusal("PERMISSION_DENIED", stranger.store, record("a"))


@needs_root
def test_a_user_has_records_of_their_own_and_cannot_publish(daemon, short_dir):
    short_dir.chmod(0o711)
    daemon.socket.chmod(0o666)
    with as_other_user():
        user = Service(daemon.connect())
        user.store(record("theirs"))
    assert "only the daemon's own user" in refusal(
        "PERMISSION_DENIED", lambda: user.store(record("a"), publish=True)
    )
    owner = Service(daemon.client)
    owner.store(record("own"))
    assert (user.listed(), owner.listed()) == ([("theirs", False)], [("own", False)])


def test_a_daemon_that_keeps_the_tables_locked_is_not_waited_for_for_ever(daemon):
    service = Service(daemon.client)
    service.store(record("a"))
    with (daemon.cache_dir / "tuning-v1/lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "may be suspended" in refusal("FAILED_PRECONDITION", service.store, record("b"))
        assert service.listed() == [("a", False)]
    service.store(record("b"))


def test_a_damaged_table_is_logged_and_counts_as_empty(daemon):
    service = Service(daemon.client)
    service.store(record("a"))
    file = daemon.cache_dir / "tuning-v1" / str(os.geteuid())
    file.write_bytes(file.read_bytes()[:-1])
    assert service.listed() == []
    assert str(file) in daemon.log
    service.store(record("b"))
    assert service.listed() == [("b", False)]


def test_a_stored_record_opens_and_still_finds_its_kernel(tuner, daemon):
    (daemon.cache_dir / "tuning-v1").mkdir()
    shutil.copy(
        SOURCE_DIR / "tests/stored/tuning-1.table", daemon.cache_dir / "tuning-v1/published"
    )
    assert Service(daemon.client).listed() == [("runs_per_thread=4", True)]
    assert tuner.run(call) == "4 False"
