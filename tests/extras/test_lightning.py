"""`weightsmith profile` on a Lightning script, whose backward pass is in the optimizer's step."""

import weightsmith as ws

SCRIPT = """
import sys, time, lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 20
    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(4)

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def validation_step(self, batch):
        self.layer(batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

saving = ModelCheckpoint(every_n_train_steps=5)
trainer = lightning.Trainer(max_epochs=2, default_root_dir=sys.argv[1], callbacks=[saving], limit_val_batches=2)
trainer.fit(Module(), torch.utils.data.DataLoader(Data(), 2), torch.utils.data.DataLoader(Data(), 1))
"""  # noqa: E501


def test_steps_loaders_and_saves_are_found(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    profile = ws.profile(script, tmp_path, out=tmp_path / "out")
    calls = {row.name: row.calls for row in profile.focus.spans}
    assert (profile.exit_status, profile.steps, profile.bottleneck) == (0, 20, "data")
    wanted = {"backward": 20, "optimizer": 20, "checkpoint": 4, "evaluation": 3}
    assert {name: calls[name] for name in wanted} == wanted
    assert {x.trains: x.batches for x in profile.focus.loaders} == {True: 20, False: 6}
    assert profile.advice[0].change["num_workers"] > 1
    assert "met a fault" not in profile.verdict()
