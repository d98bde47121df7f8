import pytest

import playground
from tests.references import CHECKPOINTS


@pytest.fixture(scope="module")
def served():
    with playground.load("austen", CHECKPOINTS["lstm"], CHECKPOINTS["txl_holmes"]) as loaded:
        yield loaded
