"""What an earlier version left in a remote cache."""

import json

from tests.support.daemon import wait_for
from tests.support.stored import STORED

TUNING_KEY = "kcd:v1:entry:23376c107bc07fd7605c1c9c91fce3f2ab83c7362f799c812f36d7b3971b8fe0"


def test_stored_tuning_results_reach_a_host_that_has_the_signing_key(start_host, redis, user):
    redis("SET", TUNING_KEY, (STORED / "remote-tuning-1.entry").read_bytes())
    key = user.folder / "key"
    key.touch(0o600)
    key.write_text("s" * 32)
    host = start_host(redis.url, "--remote-signing-key-file", key, real=True)
    user.env["KCD_ADDRESS"] = host.address
    record = json.loads(wait_for(lambda: user.kcdctl("tune", "--list", "--json")))
    assert (record["configuration"], record["published"]) == ("runs_per_thread=4", True)
