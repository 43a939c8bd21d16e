"""Who waits for what. The stand-in compiler holds each compile until the test lets it go."""

import pytest

from tests.support.daemon import example, is_running, kernel, wait_for
from tests.support.stock_client import refusal, served_from


@pytest.fixture
def busy(start_daemon, stand_in):
    """A daemon whose one worker is held in a compile, and that has served kernel 0 before."""
    daemon = start_daemon(*stand_in.flags, "--workers=1", "--max-queue=8")
    daemon.compile(kernel(0))
    stand_in.order("wait")
    daemon.held = daemon.client.submit(kernel(1))
    daemon.worker = stand_in.wait_for_compile(2)
    return daemon


def enqueue(daemon, request, client=None, **options):
    before = daemon.status().queued
    call = (client or daemon.client).submit(request, **options)
    wait_for(lambda: daemon.status().queued > before or call.done())
    return call


def test_64_clients_that_want_the_same_100_kernels_cause_100_compiles(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=4")
    clients = [daemon.connect() for _ in range(64)]
    calls = [[client.submit(kernel(number)) for client in clients] for number in range(100)]
    for same in calls:
        responses = [call.result() for call in same]
        assert [served_from(response) for response in responses].count("compiled") == 1
        assert len({response.artifact for response in responses}) == 1
    assert daemon.status().compiles == len(stand_in.compiles()) == 100


def test_the_kernels_of_one_request_compile_side_by_side(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=4")
    stand_in.order("wait")
    call = daemon.client.submit(example("softcap_backward.json"))
    stand_in.wait_for_compile(4)
    assert len(set(stand_in.compiles())) == 4 and not call.done()


def test_hits_do_not_wait_for_a_busy_pool_or_a_full_queue(busy, start_daemon, stand_in):
    waiting = [enqueue(busy, kernel(10 + number)) for number in range(8)]
    assert "limit of 8 jobs" in refusal("RESOURCE_EXHAUSTED", busy.compile, kernel(2))
    assert served_from(busy.compile(kernel(0))) == "memory"
    assert served_from(busy.compile(kernel(0, target="9.0"))) == "memory"

    neighbour = start_daemon(*stand_in.flags, "--workers=1")
    stand_in.order("succeed", *neighbour.wait_until_idle(1))
    neighbour.compile(kernel(2))
    assert served_from(busy.compile(kernel(2))) == "disk"
    assert not any(call.done() for call in waiting)


def test_live_calls_go_before_background_ones_and_clients_take_turns(busy, stand_in):
    background = enqueue(busy, kernel(10, call={"background": True}))
    many = [enqueue(busy, kernel(20 + number)) for number in range(3)]
    one = enqueue(busy, kernel(30), busy.connect())

    expected = [busy.held, many[0], one, many[1], many[2], background]
    while expected:
        stand_in.order("succeed", busy.worker)
        wait_for(lambda: any(call.done() for call in expected))
        assert served_from(expected.pop(0).result(timeout=0)) == "compiled"


def test_a_caller_who_leaves_drops_its_job_unless_another_wants_it(busy, stand_in):
    unwanted = enqueue(busy, kernel(10))
    leaver = enqueue(busy, kernel(11))
    stayer = busy.client.submit(kernel(11))
    refusal("DEADLINE_EXCEEDED", enqueue(busy, kernel(12), timeout=0.5).result)
    leaver.cancel()
    unwanted.cancel()
    wait_for(lambda: busy.status().queued == 1)

    stand_in.order("succeed")
    assert served_from(stayer.result()) == "joined"
    busy.wait_until_idle(1)
    assert busy.status().compiles == 3


def test_a_compile_that_has_begun_is_kept_for_the_caller_who_tries_again(busy, stand_in):
    busy.held.cancel()
    stand_in.order("succeed")
    assert served_from(busy.compile(kernel(1))) in ("joined", "memory", "disk")
    assert busy.status().compiles == 2


def test_workers_are_replaced_after_their_share_of_compiles(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=1", "--worker-compiles=2")
    for number in range(5):
        assert served_from(daemon.compile(kernel(number))) == "compiled"
    first, _, second, _, third = stand_in.compiles()
    assert stand_in.compiles() == [first, first, second, second, third]
    assert len({first, second, third}) == 3
    wait_for(lambda: not is_running(first))
    assert daemon.status().workers_lost == 0


def test_an_idle_pool_shrinks_to_its_floor_and_grows_with_the_load(start_daemon, stand_in):
    daemon = start_daemon(*stand_in.flags, "--workers=4", "--min-workers=2", "--worker-idle=500ms")
    wait_for(lambda: len(daemon.status().workers) > 2)
    daemon.wait_until_idle(2)
    stand_in.order("wait")
    calls = [daemon.client.submit(kernel(number)) for number in range(6)]
    stand_in.wait_for_compile(4)
    wait_for(lambda: daemon.status().queued == 2)
    assert [worker.state for worker in daemon.status().workers] == ["busy"] * 4
    stand_in.order("succeed")
    assert {served_from(call.result()) for call in calls} == {"compiled"}
    daemon.wait_until_idle(2)


def test_large_kernels_in_the_queue_are_limited_by_their_bytes(busy):
    def large(number):
        code = f"#{' ' * 2_000_000}\nout = x + {number}"
        return kernel(pointwise={"code": code, "outputs": ["out"]})

    first = enqueue(busy, large(1000))
    assert "limit of 2 MiB" in refusal("RESOURCE_EXHAUSTED", busy.compile, large(1001))
    small = enqueue(busy, kernel(2))
    first.cancel()
    wait_for(lambda: busy.status().queued == 1)
    assert not enqueue(busy, large(1002)).done()
    assert not small.done()


def test_one_clients_slow_plans_do_not_hold_up_anothers(busy):
    code = "y = gelu(y);" * 1200 + "y = y - sum(y);" * 30 + "out = y"
    slow = [
        {"target": "sm_90a", "tensors": kernel()["tensors"]}
        | {"reduction": {"code": f"y = x + {n};{code}", "dims": [0], "outputs": ["out"]}}
        for n in range(12)
    ]
    other = busy.connect()
    other.is_healthy()
    calls = [busy.client.submit(each) for each in slow]
    # These bytes are new, so this hit has to be planned.
    assert served_from(other.submit(kernel(0, target="9.0")).result()) == "memory"
    # The first to be planned is queued, and the rest are refused for their size.
    assert sum(call.done() for call in calls) < 6


def test_a_request_of_very_many_fields_is_refused_before_it_is_parsed(busy):
    for request in (b"\x0a\x00" * 200_000, kernel(tensors=[{"shape": [1] * 200_000}])):
        call = busy.client.submit(request)
        assert "over 100000 fields" in refusal("INVALID_ARGUMENT", call.result)
