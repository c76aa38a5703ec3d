import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # avoids oversubscribing the cores, also in subprocesses
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def dino(tmp_path_factory):
    """Point DDIT_DINO at a tiny DINOv2 with random weights, so that no test needs a download."""
    import transformers

    model_directory = tmp_path_factory.mktemp("dino")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=224)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.Dinov2Model(config).save_pretrained(model_directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDIT_DINO", str(model_directory))
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign the e2e tests to one xdist worker, so that each server starts once."""
    for item in items:
        if item.path.parent.name == "e2e":
            item.add_marker(pytest.mark.xdist_group("server"))
