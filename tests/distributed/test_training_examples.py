"""The examples of docs/training.md that are files of their own."""

from pathlib import Path

import pytest
import torch

from tests.distributed.launching import run_ranks

pytestmark = pytest.mark.slow

# In torchrun's place. The ranks meet through a file, so that nothing listens beyond loopback.
RANK = """
import functools, os, runpy, sys, torch.distributed as dist
os.chdir(sys.argv[1])
rank, size = map(int, sys.argv[2:])
store = dist.FileStore(f"store{size}", size)
dist.init_process_group = functools.partial(dist.init_process_group, "gloo", store=store, rank=rank, world_size=size)
runpy.run_path("train.py")
"""


def example(name):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    return page.split(f"```python\n# {name}\n")[1].partition("```")[0]


def test_fsdp_resumes_on_another_world_size(tmp_path):
    (tmp_path / "train.py").write_text(example("train.py"))
    for size in (3, 2):
        assert run_ranks(lambda rank, size=size: ["-c", RANK, tmp_path, rank, size], size) == [0] * size

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 31), torch.nn.ReLU(), torch.nn.Linear(31, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(4):
        model(torch.randn(8, 16, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    saved = torch.load(tmp_path / "last.pt")
    assert saved["step"] == 4
    torch.testing.assert_close(dict(saved["model"]), dict(model.state_dict()))
    expected = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    torch.testing.assert_close(saved["optimizer"]["state"], expected)


def test_lightning_saves_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")
    exec(example("checkpoint_io.py"), namespace := {})

    class Model(lightning.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def fit(folder, epochs, plugins, resume=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            default_root_dir=folder, max_epochs=epochs, plugins=plugins, accelerator="cpu", **quiet
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.eye(4), 2), ckpt_path=resume)
        (path,) = (folder / "checkpoints").iterdir()
        return path

    halfway = fit(tmp_path / "ours", 2, [namespace["LazyCheckpointIO"]()])
    found = torch.load(fit(tmp_path / "resumed", 4, [namespace["LazyCheckpointIO"]()], halfway))
    expected = torch.load(fit(tmp_path / "theirs", 4, None))
    assert found["global_step"] == 8 and found["lr_schedulers"] == expected["lr_schedulers"]
    torch.testing.assert_close(found["state_dict"], expected["state_dict"], rtol=0, atol=0)
