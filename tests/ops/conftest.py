import random

import pytest
import torch


@pytest.fixture
def rng(backend, no_grad):
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield random.Random(0)
    torch.set_num_threads(threads)
