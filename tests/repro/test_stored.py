"""The repros in tests/stored, which earlier versions wrote."""

import os

import pytest

from tests.repro.support import code_in
from tests.support.stored import STORED


def test_a_stored_repro_of_a_failed_compile_fails_alike_through_its_header(user):
    message = user.refusal("replay", STORED / "failed-compile-1.repro")
    assert "it fails as it was recorded" in message
    assert 'identifier "undefined_name" is undefined' in message


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="its code is for x86-64")
def test_a_stored_repro_of_a_launch_runs_its_own_artifact_on_its_own_input(user):
    replay = user.start_kcdctl("replay", STORED / "launch-1.repro", "--trust-host-code")
    out, notes = replay.communicate()
    assert "its results match the reference" in out, notes
    assert "made up" not in notes
    assert user.own_daemons() == []


def test_a_stored_repro_of_a_wrong_result_opens_and_its_native_code_runs_only_on_trust(user):
    stored = STORED / "wrong-result-1.repro"
    assert "erf(" in code_in(stored)
    if os.uname().machine != "x86_64":
        pytest.skip("its code is for x86-64")
    # This is about a daemon or a bundle that the user chose, and not about strangers' files.
    user.env["KCD_TRUST_HOST_CODE"] = 1
    out, notes = user.start_kcdctl("replay", stored).communicate()
    assert "the failure does not happen here" in out
    assert "pass --trust-host-code" in notes
    user.move_to_another_machine()
    message = user.refusal("replay", stored, "--trust-host-code")
    assert "it fails as it was recorded: `out` differs" in message
    assert user.own_daemons() == []
