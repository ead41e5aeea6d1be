"""What each of two ranks runs for test_frameworks.py: python -m tests.torch.ranks NAME FOLDER

It saves the batches that each run's training steps were given.
"""

import os
import sys
from pathlib import Path

from torchvision.datasets import ImageFolder

import warmpix
from tests.support.datasets import FIXED, RANDOM, Pairs, Stream, torch, with_bad
from warmpix.torch import DataLoader, ImageLoader, defer

RANK = int(os.environ["RANK"])
BAD = [0, 5]


def with_lightning(folder, engine):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self, make_loader):
            super().__init__()
            self.layer, self.seen, self.make_loader = torch.nn.Linear(1, 1), [], make_loader

        def train_dataloader(self):
            return self.make_loader()

        def training_step(self, batch, index):
            self.seen.append(batch)
            return self.layer(batch[0].float().mean()[None]).sum()

        def predict_step(self, batch, index):
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-6)

    common = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
    common |= {"enable_progress_bar": False, "enable_model_summary": False}

    def fit(name, make_loader, in_hook, step=None):
        saving = ModelCheckpoint(folder / name, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = lightning.Trainer(
            max_epochs=3,
            callbacks=[] if step else [saving],
            enable_checkpointing=not step,
            reload_dataloaders_every_n_epochs=int(in_hook),
            **common,
        )
        model, checkpoint = Model(make_loader), step and folder / name / f"step={step}.ckpt"
        trainer.fit(model, None if in_hook else make_loader(), ckpt_path=checkpoint)
        return model.seen

    tree, pairs = ImageFolder(folder / "tree", RANDOM), Pairs(defer(RANDOM), with_bad(BAD))
    options, small = {"engine": engine, "seed": 1}, warmpix.Transform(resize=(8, 8))
    loaders = {  # the first is made before the process group starts
        "ImageLoader": lambda: ImageLoader(
            tree.samples, engine, 2, small, shuffle=True, random_crop=True, seed=1
        ),
        "folder": lambda: DataLoader(tree, 2, shuffle=True, **options),
        "deferred": lambda: DataLoader(pairs, 1, shuffle=True, on_error="skip", **options),
    }
    runs = {}
    for in_hook in False, True:
        for name, make in loaders.items():
            name += " rebuilt" * in_hook
            runs[name] = {step: fit(name, make, in_hook, step) for step in (None, 5, 8)}
    trainer = lightning.Trainer(**common)
    return runs, trainer.predict(Model(None), DataLoader(tree, 2, **options))


def with_accelerate(folder, engine):
    import accelerate

    def run(dataset, checkpoint=None, **options):
        accelerate.utils.set_seed(0)
        config = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        loader = DataLoader(dataset, 2, engine=engine, pin_memory=True, **options)
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
        if checkpoint:
            accelerator.load_state(checkpoint)
            loader.set_epoch(1)
        seen = []
        for part in [accelerator.skip_first_batches(loader, 1)] if checkpoint else [loader] * 2:
            for images, labels in part:
                accelerator.backward(model(images.mean()[None]).sum())
                seen.append([images, labels])
                if len(seen) == 5:
                    accelerator.save_state(folder / "state")
        accelerator.wait_for_everyone()
        return seen

    tree, shuffled = ImageFolder(folder / "tree", FIXED), {"shuffle": True, "num_workers": 1}
    return {
        "folder": run(tree, **shuffled),
        "resumed": run(tree, folder / "state", **shuffled),
        "random": run(Pairs(defer(RANDOM))),
        "skipping": run(Pairs(defer(FIXED), with_bad([4, 5, 9])), on_error="skip", num_workers=1),
        "stream": run(Stream(defer(FIXED)), num_workers=1),
    }


if __name__ == "__main__":
    folder, run = Path(sys.argv[2]), globals()[f"with_{sys.argv[1]}"]
    with warmpix.Engine("cpu", "8MiB") as engine:
        torch.save(run(folder, engine), folder / f"{RANK}.pt")
    torch.distributed.destroy_process_group()
