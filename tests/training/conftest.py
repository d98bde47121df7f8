import random
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

if find_spec("fastai"):
    import_module("playground.training.modules")  # Imports fastai without warnings.
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def global_seeds():
    """Seed the global generators, which training uses for batches, initial weights and dropout."""
    random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def story() -> str:
    """About 16,000 characters in a grammar that a tiny network learns in a few steps."""
    choose = random.Random(0).choice
    people = ["The miller", "The queen", "A stranger", "Her brother", "Nobody"]
    verbs = ["carried", "painted", "forgot", "bought", "mended"]
    things = ["the lantern", "a basket", "the letter", "some apples", "the wheel"]
    return "\n\n".join(
        f"{choose(people)} {choose(verbs)} {choose(things)} on day {day}.\n"
        f"{choose(people)} {choose(verbs)} {choose(things)}, and went home."
        for day in range(200)
    )


@pytest.fixture(scope="module", autouse=True)
def single_torch_thread():
    """Use one thread: on a busy machine, torch's threads mostly wait for each other."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
