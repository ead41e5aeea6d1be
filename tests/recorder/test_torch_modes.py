"""Lazy tensors under torch's modes and autograd, and over many batches."""

import copy

import pytest

from tests.support.recording import assert_equal, both_ways, opened, recorded, replayed, torch
from warmpix.frontends.recorder.tape import pending
from warmpix.torch.recording import Recorder

F = pytest.importorskip("torchvision.transforms.functional")
v2 = pytest.importorskip("torchvision.transforms.v2")


@pytest.fixture
def cpu(open_engine):
    opened(0), opened(1), opened(0, "L")
    return open_engine("cpu")


def floats(seed=0):
    return F.to_tensor(opened(seed))


def levels():
    return F.pil_to_tensor(opened())


IN_INFERENCE_MODE = {
    "contiguous": lambda: floats().permute(1, 2, 0).contiguous(),
    "reshape": lambda: floats().permute(1, 2, 0).reshape(-1),
    "to": lambda: levels().to(torch.float32),
    "a copy": lambda: [one := floats(), one.to("cpu", copy=True).add_(1)],
    "resize": lambda: v2.Resize(20)(levels()),
    "mixup": lambda: torch.stack([floats(), floats(1)]).mul_(0.3).add_(floats(1)[None, :1]),
}


@pytest.mark.parametrize("name", IN_INFERENCE_MODE)
def test_inference_mode(engine, name):
    """Lightning validates in it, and workers inherit it."""
    with torch.inference_mode():
        _, counts = both_ways(engine, IN_INFERENCE_MODE[name])
    assert not counts.on_host


def test_tensors_that_cross_inference_mode(cpu):
    def make():
        outer = floats() + floats(1)
        with torch.inference_mode():
            part, inner = outer[:, 2:5], outer**2
            inner += floats(1)
        outer += 1
        return part.tolist(), inner.tolist(), outer

    both_ways(cpu, make)


def test_a_recorder_from_inference_mode_can_be_stopped():
    with torch.inference_mode():
        recorder = Recorder()
    recorder.stop()
    assert not recorder.is_on


def test_another_default_device(cpu):
    def make():
        canvas = floats().new_ones(2, 3, 4)
        with torch.device("meta"):
            return canvas.tolist()

    both_ways(cpu, make)


@pytest.mark.parametrize("change", [torch.mul, torch.Tensor.mul_])
def test_gradients_go_through_a_batch(cpu, change):
    plain, weight = (torch.ones(3, 1, 1, requires_grad=True) for _ in range(2))
    change(floats(), plain).sum().backward()
    (batch, leaf), _ = recorded(cpu, lambda: (change(floats(), weight), floats().requires_grad_()))
    batch.sum().backward()
    assert_equal(weight.grad, plain.grad)
    assert leaf.requires_grad
    assert leaf.is_leaf


def test_a_model_that_a_data_set_builds(cpu):
    def make():
        image, model = floats(), torch.nn.Conv2d(3, 2, 3).requires_grad_(False)
        return type(model.weight), model(image)

    both_ways(cpu, make)


class Tagged(torch.Tensor):
    pass


ODD = {
    "a subclass": lambda: (floats().as_subclass(Tagged) + 1)[1:].flip(2),
    "a level that the image lacks": lambda: 255 // F.pil_to_tensor(opened().point([7] * 768)),
    "images as channels": lambda: F.normalize(
        torch.stack([F.to_tensor(opened(0, "L"))[0]] * 3), [0.1, 0.2, 0.3], [1, 2, 3]
    ),
    "single values": lambda: torch.tensor([floats()[0, 0, 0], floats().amax(), *floats()[:, 0, 0]]),
    "format": lambda: f"{floats()[0, 0, 0]:.2f}",
    "a shallow copy": lambda: [one := floats(), copy.copy(one).add_(1)],
}


@pytest.mark.parametrize("name", ODD)
def test_odd_code(cpu, name):
    both_ways(cpu, ODD[name])


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(
    "mistake", [lambda x: x.fill_(300), lambda x: x.clamp(0, 300), lambda x: x.float() & x.float()]
)
def test_an_error_comes_from_its_own_line(cpu, mistake, is_mixed):
    with Recorder():
        tensor = levels() + F.pil_to_tensor(opened(1)) if is_mixed else levels()
        with pytest.raises(RuntimeError, match=r"without overflow|not implemented for 'Float'"):
            mistake(tensor)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_kept_tensor_does_not_keep_all_batches(cpu, is_changed):
    def batch_with(kept):
        return (kept.add_ if is_changed else kept.add)(floats(1)).clone()

    recorder, plain, calls = Recorder(), floats(), []
    recorder.trust()
    with recorder:
        kept = floats()
    for _ in range(30):
        with recorder:
            batch = batch_with(kept)
        calls.append(len(pending(kept.memory.users())))
        recording = recorder.pack(batch)
        assert_equal(replayed(cpu, recording, recorder), batch_with(plain))
        assert is_changed or not recording.counts.on_host
    assert max(calls[15:]) <= max(calls[:15])
