from contextlib import ExitStack

import pytest

import manyworld as mw
from support import formed


@pytest.fixture
def manager():
    with mw.WorldManager() as made:
        yield made


@pytest.fixture
def pair():
    with formed(2) as worlds:
        yield worlds


@pytest.fixture
def stack():
    with ExitStack() as entered:
        yield entered


# For the tests of the torch backend.


@pytest.fixture
def torch_ranks():
    return pytest.importorskip("torch_ranks")


@pytest.fixture
def start(torch_ranks):
    with torch_ranks.rank_factory() as factory:
        yield factory


@pytest.fixture
def port(torch_ranks):
    with torch_ranks.reserved_port() as number:
        yield number


@pytest.fixture
def tcp(port):
    return f"tcp://127.0.0.1:{port}"


@pytest.fixture(params=["tcp", "file"])
def method(request, tcp, tmp_path):
    return tcp if request.param == "tcp" else f"file://{tmp_path}/store"


@pytest.fixture(scope="module")
def shared_trio():
    """For the tests of one file that leave the default group as they found it."""
    torch_ranks = pytest.importorskip("torch_ranks")
    with torch_ranks.rank_factory() as factory, torch_ranks.reserved_port() as number:
        ranks = [factory() for _ in range(3)]
        torch_ranks.init_all(ranks, f"tcp://127.0.0.1:{number}")
        yield ranks


@pytest.fixture
def trio(torch_ranks, start, tcp):
    ranks = [start() for _ in range(3)]
    torch_ranks.init_all(ranks, tcp)
    return ranks
