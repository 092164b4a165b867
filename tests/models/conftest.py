import pytest
import torch

from pano_models import create_model, save_model


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    save_model(
        create_model("segformer_b0", 6),
        path := tmp_path_factory.mktemp("weights") / "model.safetensors",
    )
    return path


@pytest.fixture
def segment(pano, weights, tmp_path):
    return lambda *more, out=tmp_path / "out": pano(
        "segment", "--weights", weights, "--out", out, "--device", "cpu", *more
    )
