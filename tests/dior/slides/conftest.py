import shutil

import pytest
import timm
import torch

from dior.slides.synthetic import write_slide


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """Arguments of `embed_slides` for a small network with random weights."""
    weights = tmp_path_factory.mktemp("encoder") / "weights.pth"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        torch.save(timm.create_model("test_resnet").state_dict(), weights)
    return {"encoder": "test_resnet", "weights": weights, "tile_size": 32, "mpp": 2.0}


@pytest.fixture(scope="session")
def tiny_options(tiny_encoder):
    """The same on the command line."""
    return [text for key, value in tiny_encoder.items() for text in (f"--{key.replace('_', '-')}", str(value))]


@pytest.fixture(scope="session")
def three_slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    for seed, name in enumerate(["007", "TCGA-05.4b1c", "=é [1]"]):
        write_slide(folder / f"{name}.tiff", 1024, 768, severities=[seed / 2], seed=seed)
    return folder


@pytest.fixture
def slides(three_slides, tmp_path):
    return shutil.copytree(three_slides, tmp_path / "slides")
