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
