"""Batch handlers from Python."""

import threading

import numpy as np
import pytest

from manyworld.serving import HandlerFailedError, Reply, Unhealthy
from serving_support import lead, on_thread, start, tags
from support import PATIENCE, eventually


def in_batches(stack, pool, handler, **options):
    return start(stack, pool.address, lambda replica: replica.run_batches(handler, **options))


def outcomes(works):
    """Each request's tag, or the text of its HandlerFailedError."""
    for work in works:
        try:
            yield work.wait().tag
        except HandlerFailedError as error:
            yield error.cause


def test_a_free_handler_takes_what_waits_and_may_return_views_of_one_buffer(stack):
    buffer, batches, go = np.zeros((8, 20_000)), [], threading.Event()

    def negate(requests):
        batches.append(tags(requests))
        assert go.wait(PATIENCE)
        for row, request in zip(buffer, requests, strict=False):
            row[:] = -request["x"].numpy()
        return [{"y": row} for row in buffer[: len(requests)]]

    pool = lead(stack)
    replica, _ = in_batches(stack, pool, negate, max_batch=8)
    works = [pool.submit({"x": np.zeros(1)})]
    eventually(lambda: batches)
    works += [pool.submit({"x": np.array([n])}, tag=n) for n in range(1, 12)]
    eventually(lambda: replica.status().queued == 11)
    go.set()
    assert [set(work.wait()["y"].numpy()) for work in works] == [{-n} for n in range(12)]
    assert batches == [[0], list(range(1, 9)), [9, 10, 11]]


def test_max_wait_fills_a_batch_or_passes(stack):
    sizes = lambda requests: [Reply(tag=len(requests))] * len(requests)  # noqa: E731
    patient, hasty = lead(stack), lead(stack)
    in_batches(stack, patient, sizes, max_batch=3, max_wait=PATIENCE)
    in_batches(stack, hasty, sizes, max_batch=3, max_wait=0.01)
    works = [patient.submit()]
    assert hasty.submit().wait().tag == 1
    works += [patient.submit(), patient.submit()]
    assert list(outcomes(works)) == [3, 3, 3]


def test_an_exception_or_a_bad_output_fails_only_its_request(stack):
    calls = []

    def handle(requests):
        calls.append(len(requests))
        return [requests[0], ValueError("too long"), "text", requests[3]]

    pool = lead(stack)
    in_batches(stack, pool, handle, max_batch=4, max_wait=PATIENCE)
    first, second, third, fourth = outcomes([pool.submit(tag=tag) for tag in range(4)])
    assert (first, fourth, calls) == (0, 3, [4])
    assert "ValueError: too long" in second and "not str" in third


@pytest.mark.parametrize(
    ("spoilt", "text"),
    [
        (lambda requests: 1 / 0, "ZeroDivisionError"),
        (lambda requests: requests[1:], "returned 0 output"),
        (lambda requests: requests * 2, "returned 2 output"),
        (lambda requests: np.zeros(len(requests)), "must be a list"),
    ],
    ids=["raises", "too few", "too many", "not a list"],
)
def test_the_culprit_of_a_failed_call_is_found(stack, spoilt, text):
    pool = lead(stack)
    handle = lambda requests: spoilt(requests) if 2 in tags(requests) else requests  # noqa: E731
    in_batches(stack, pool, handle, max_batch=4, max_wait=PATIENCE)
    results = list(outcomes([pool.submit(tag=tag, timeout=PATIENCE / 2) for tag in range(4)]))
    assert text in results.pop(2)
    assert results == [0, 1, 3]


def test_conversations_batch_together_and_replay_after_a_failed_call(stack):
    batches = []

    def add_up(requests):
        batches.append(tags(requests))
        for request in requests:
            request.state["sum"] = request.state.get("sum", 0) + request.tag
        if 13 in tags(requests):
            raise ValueError("unlucky")
        return [Reply(tag=request.state["sum"]) for request in requests]

    def held(requests):
        if tags(requests) != [0]:
            return add_up(requests)
        eventually(lambda: replica.status().queued == 3)
        return requests

    def together(*numbers):
        pool.submit()
        eventually(lambda: replica.status().running == 1)
        return list(outcomes([c.submit(tag=n) for c, n in zip(chats, numbers, strict=True)]))

    pool = lead(stack)
    replica, _ = in_batches(stack, pool, held)
    chats = [pool.conversation() for _ in range(3)]
    assert together(1, 2, 3) == [1, 2, 3]
    eventually(lambda: replica.status().running == 0)
    first, second, third = together(10, 13, 30)
    assert (first, third) == (11, 33) and "unlucky" in second
    assert batches[:2] == [[1, 2, 3], [10, 13, 30]]
    assert chats[1].submit(tag=20).wait().tag == 22


def test_unhealthy_in_place_of_an_output_sends_that_request_elsewhere(stack):
    pool = lead(stack)
    in_batches(stack, pool, lambda requests: [Unhealthy("no GPU")] * len(requests))
    work = pool.submit(tag=3, timeout=PATIENCE)
    eventually(lambda: any(each.out for each in pool.status().replicas))
    on_thread(stack, pool, lambda request: request)
    assert work.wait().tag == 3


def test_an_exit_hands_the_whole_batch_on(stack):
    calls = []

    def leave(requests):
        calls.append(len(requests))
        raise SystemExit(3)

    pool = lead(stack)
    _, running = in_batches(stack, pool, leave, max_batch=2, max_wait=PATIENCE)
    works = [pool.submit(tag=tag, timeout=PATIENCE) for tag in (1, 2)]
    assert running.exception(PATIENCE).code == 3
    on_thread(stack, pool, lambda request: request)
    assert (list(outcomes(works)), calls) == ([1, 2], [2])


def test_a_handler_that_sorts_its_list_gives_nobody_anothers_answer(stack, caplog):
    def sort_and_echo(requests):
        requests.sort(key=lambda request: -request.tag)
        return requests

    pool = lead(stack)
    in_batches(stack, pool, sort_and_echo, max_batch=3, max_wait=PATIENCE)
    works = [pool.submit(tag=tag) for tag in range(3)]
    assert list(outcomes(works)) == [0, 1, 2]
    assert "reordered its list" in caplog.text
