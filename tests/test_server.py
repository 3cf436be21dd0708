"""A rank's server, over real sockets on loopback."""

import concurrent.futures
import contextlib
import multiprocessing
import queue
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist

from support import prepared, train
from zcore import ZcoreError
from zcore._runtime.control import server, wire
from zcore._runtime.control.rpc import Rpc
from zcore_zoo import spawn

CPU = torch.device("cpu")


class Setting:
    """Rank 0 serves. It echoes at once, and leaves each "wait" for the test to answer."""

    def __init__(self, cleanup):
        self.store, self.cleanup = dist.HashStore(), cleanup
        self.waiting, self.hung_up = queue.SimpleQueue(), queue.SimpleQueue()
        serving = self.rank(0)
        self.server = serving.server
        self.server.handlers["echo"] = lambda sender, request, data: (request, [memoryview(data)])
        self.server.deferring["wait"] = lambda sender, request, reply: self.waiting.put(reply)
        self.server.on_hang_up = self.hung_up.put
        self.port = self.server.listen("127.0.0.1")
        self.store.set("address/0", f'["127.0.0.1", {self.port}, "{self.server.token.hex()}"]')

    def rank(self, rank):
        return self.cleanup.enter_context(contextlib.closing(Rpc(rank, self.store, CPU, 30)))

    def connect(self, rank, then=b"", token=None):
        connection = self.cleanup.enter_context(socket.create_connection(("127.0.0.1", self.port), 30))
        connection.sendall(wire.GREETING.pack(token or self.server.token, rank) + then)
        return connection


@pytest.fixture
def setting():
    with contextlib.ExitStack() as cleanup:
        yield Setting(cleanup)


def request(verb, **fields):
    return wire.encode({"verb": verb, "request": fields})


def test_ranks_that_wait_for_a_reply_take_no_thread(setting):
    before = threading.active_count()
    connections = [setting.connect(rank, request("wait")) for rank in range(1, 101)]
    replies = [setting.waiting.get(timeout=30) for _ in connections]
    assert threading.active_count() <= before
    for number, reply in enumerate(replies):
        reply(server.encode_reply({"number": number}))
    assert sorted(wire.receive(each, ())[0]["reply"]["number"] for each in connections) == list(range(100))


def test_a_quiet_connection_loses_its_thread_and_is_served_again(setting, monkeypatch):
    monkeypatch.setattr(server, "_QUIET_SECONDS", 0.01)
    caller = setting.rank(1)
    for number in range(2):
        assert caller.call(0, "echo", {"n": number}, send=[memoryview(b"abc")]) == ({"n": number}, b"abc")
        (link,) = setting.server._links
        link.thread.join(30)
        assert not link.thread.is_alive()
    assert setting.hung_up.empty()


def test_one_connection_carries_both_kinds_of_request_in_any_order(setting):
    caller = setting.rank(1)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for verb in ["echo", "echo", "wait", "wait", "echo", "wait"]:
            answer = pool.submit(caller.call, 0, verb, {"verb": verb})
            if verb == "wait":
                setting.waiting.get(timeout=30)(server.encode_reply({"verb": verb}))
            assert answer.result(30)[0] == {"verb": verb}


def test_a_rank_that_stops_in_the_middle_of_a_message_holds_up_no_other(setting):
    whole = request("echo", text="late")
    slow = setting.connect(1, whole[:20])
    assert setting.rank(2).call(0, "echo", {"text": "first"})[0] == {"text": "first"}
    slow.sendall(whole[20:])
    assert wire.receive(slow, ())[0] == {"reply": {"text": "late"}}


def test_a_rank_that_does_not_read_a_long_reply_holds_up_no_other_for_long(setting, monkeypatch):
    monkeypatch.setattr(server, "_SLOW_READER_SECONDS", 0.01)
    slow, long = setting.connect(1, request("wait")), {"text": "x" * (32 << 20)}
    setting.waiting.get(timeout=30)(server.encode_reply(long))
    assert setting.rank(2).call(0, "echo", {})[0] == {}
    assert wire.receive(slow, ())[0] == {"reply": long}


def test_a_rank_that_hangs_up_while_it_waits_is_reported_when_its_reply_is_due(setting):
    setting.connect(7, request("wait")).close()
    reply = setting.waiting.get(timeout=30)
    while setting.server._links:
        time.sleep(0.01)
    assert setting.hung_up.empty()
    reply(server.encode_reply({}))
    assert setting.hung_up.get(timeout=30) == 7


def test_a_rank_that_gives_up_on_a_quick_request_is_not_taken_for_dead(setting):
    connection = setting.connect(7, request("wait"))
    setting.waiting.get(timeout=30)(server.encode_reply({}))
    wire.receive(connection, ())
    connection.sendall(request("echo"))
    connection.close()
    while setting.server._links:
        time.sleep(0.01)
    setting.connect(8, request("wait")).close()
    setting.waiting.get(timeout=30)(server.encode_reply({}))
    assert setting.hung_up.get(timeout=30) == 8


def test_a_caller_without_the_token_is_not_answered_and_is_no_rank(setting):
    assert setting.connect(1, token=b"?" * 32).recv(1) == b""
    assert setting.hung_up.empty()


@pytest.mark.parametrize("table", ["handlers", "deferring"])
def test_a_handlers_error_reaches_the_caller(setting, table):
    getattr(setting.server, table)["divide"] = lambda *_: 1 / 0
    with pytest.raises(ZcoreError, match="rank 0 failed to answer rank 1: ZeroDivisionError"):
        setting.rank(1).call(0, "divide", {})


@pytest.mark.slow
def test_rank_zero_has_as_many_threads_among_six_ranks_as_among_two():
    def rank(rank):
        engine, model, optimizer = prepared()
        train(model, optimizer, steps=2)
        counts = []
        for _ in range(40 if rank == 0 else 0):  # meanwhile the others wait at a meeting
            time.sleep(server._QUIET_SECONDS / 10)
            counts.append(threading.active_count())
        assert engine.all_ranks_reach("the end")
        return min(counts, default=None)

    assert spawn(rank, 6)[0] == spawn(rank, 2)[0]


def test_a_forked_childs_forward_pass_is_refused_on_every_rank_and_harms_none():
    def rank():
        _, model, optimizer = prepared()

        def forward():
            with pytest.raises(ZcoreError, match="forked process"):
                model(torch.ones(8))

        (child := multiprocessing.get_context("fork").Process(target=forward)).start()
        child.join(30)
        assert child.exitcode == 0
        train(model, optimizer)

    spawn(rank, 2)
