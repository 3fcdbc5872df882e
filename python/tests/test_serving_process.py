"""Serving within a process's life: its HTTP port, forks, and the interpreter's exit."""

import http.client
import socket
import time

import pytest

import manyworld as mw
from manyworld.serving import Pool, Replica
from serving_support import in_process, lead, replica_of, serving_script, start
from support import PATIENCE, eventually, finish


def host_and_port(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


def get(address, path):
    connection = http.client.HTTPConnection(*host_and_port(address), timeout=PATIENCE)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def test_probes_and_metrics_follow_the_pool_and_the_replica(stack):
    pool = lead(stack, http="127.0.0.1:0")
    assert [get(pool.http_address, path)[0] for path in ("/livez", "/readyz")] == [200, 503]
    replica = replica_of(stack, pool, lambda request: request, model="smol", http="127.0.0.1:0")
    pool.submit(model="smol", timeout=PATIENCE).wait()
    for member in (pool, replica):
        with socket.create_connection(host_and_port(member.http_address), PATIENCE) as malformed:
            malformed.sendall(b"\0\1 not HTTP\r\n\r\n")
            assert malformed.makefile("rb").readline().startswith(b"HTTP/1.1 400")
        assert get(member.http_address, "/readyz")[0] == 200
        for page in (member.metrics(), get(member.http_address, "/metrics")[1]):
            assert 'model="smol"' in page
    with pytest.raises(mw.AddressInUseError, match="http"):
        Pool("127.0.0.1:0", http=pool.http_address)
    pool.drain().wait()
    assert get(pool.http_address, "/readyz")[0] == 503


def test_no_port_is_opened_without_http(stack):
    pool = lead(stack)
    assert pool.http_address == stack.enter_context(Replica(pool.address)).http_address == ""


@pytest.mark.parametrize("how", ["close", "exit"])
def test_no_handler_begins_once_the_replica_is_closed(stack, how):
    def run(replica):
        def handle(request):
            calls.append(request.tag)
            eventually(lambda: request.tag or replica.status().queued == 3)
            time.sleep(0.005)  # After a long call, another thread reads the replica's inbox.
            if how == "exit":
                raise SystemExit
            replica.close()

        replica.run(handle)

    pool = lead(stack, max_attempts=100)
    for _ in range(30):
        calls, works = [], [pool.submit(tag=tag) for tag in range(4)]
        start(stack, pool.address, run)[1].exception(PATIENCE)
        assert calls == [0]
        for work in works:
            work.cancel()
        eventually(lambda: not pool.status().replicas)


def test_a_forked_child_cannot_use_or_spoil_what_it_inherits():
    code = """
        def handle(request):
            if request.tag:
                return (Reply(tag=number) for number in range(50))
            request.state["n"] = request.state.get("n", 0) + 1
            return Reply(tag=request.state["n"])

        with Pool("127.0.0.1:0", timeout=60) as pool, Replica(pool.address, timeout=60) as replica:
            threading.Thread(target=replica.run, args=(handle,)).start()
            chat, generation = pool.conversation(), pool.generate(tag=1)
            chat.submit().wait(), next(generation)
            if os.fork() == 0:
                for use in (chat.submit().wait, lambda: list(generation), pool.conversation):
                    try:
                        use()
                    except mw.ForkedError:
                        print("forked")
                del chat, generation
                sys.exit()
            print(os.wait()[1], chat.submit().wait().tag, len(list(generation)))
    """
    with serving_script(code) as parent:
        assert finish(parent) == "forked\n" * 3 + "0 2 49\n"


@pytest.mark.parametrize("run", ["run", "run_async", "run_batches"])
def test_a_replica_may_be_busy_on_a_daemon_thread_at_exit(stack, run):
    code = """
        def endless(request):
            request.state["cache"] = np.zeros(1)
            while True:
                yield np.zeros(4)

        async def endless_async(request):
            for output in endless(request):
                yield output

        def remember(requests):
            return [request.state.setdefault("cache", np.zeros(1)) for request in requests]

        replica = Replica(address, timeout=60)
        runs = {
            "run": lambda: replica.run(endless),
            "run_async": lambda: asyncio.run(replica.run_async(endless_async, concurrency=4)),
            "run_batches": lambda: replica.run_batches(remember),
        }
        threading.Thread(target=runs[sys.argv[2]], daemon=True).start()
        sys.stdin.readline()
    """
    pool = lead(stack)
    child = in_process(stack, pool, code, run)
    chat = pool.conversation(replay=False)
    generations = [pool.generate(max_unread=4096) for _ in range(3)]
    chat.submit().wait_for(PATIENCE)
    assert all(next(each).tensors for each in generations)
    assert finish(child) == ""


def test_a_leader_may_exit_with_conversations_and_generations_open():
    code = """
        import itertools

        def handle(request):
            return itertools.repeat(np.zeros(4)) if request.tag else None

        def read():
            try:
                for _ in pool.generate(tag=1):
                    reading.set()
            except mw.Error:
                pass

        pool, reading = Pool("127.0.0.1:0", timeout=60), threading.Event()
        replica = Replica(pool.address, timeout=60)
        for target in (read, lambda: replica.run(handle)):
            threading.Thread(target=target, daemon=True).start()
        chat = pool.conversation(compact=lambda inputs: inputs[0])
        chat.submit(np.zeros(4)).wait()
        unread = iter(pool.generate(tag=1))
        next(unread)
        reading.wait()
    """
    with serving_script(code) as leader:
        assert finish(leader) == ""
