"""The files and the model."""

from pathlib import Path

import torch
import torchvision

from benchmarks.common import fresh_batch, read_folder

CLASSES = 8


def write_tree(source, root, count):
    """Classes are made up, but all copies of a photo share one, so that they can be learnt."""
    photos = read_folder(source)
    for number, data in enumerate(fresh_batch(photos, count)):
        path = Path(root, str(number % len(photos) % CLASSES), f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


class Trainer:
    """In bfloat16 on a GPU, and channels last."""

    def __init__(self, device="cuda", classes=1000, model="resnet18"):
        model = torchvision.models.get_model(model, num_classes=classes)
        self._device, self._model = device, model.to(device, memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def train(self, batches):
        """The losses, once the last step is done."""
        losses = []
        for batch in batches:
            images, labels = (tensor.to(self._device, non_blocking=True) for tensor in batch)
            with torch.autocast(self._device, torch.bfloat16, enabled=images.is_cuda):
                output = self._model(images.contiguous(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(output, labels)
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).float().cpu().numpy()
