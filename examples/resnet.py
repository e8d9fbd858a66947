"""Run a trained ResNet with each batch norm, residual and ReLU folded into its convolution.

    python examples/resnet.py photo.jpg

For a GPU machine with no network, fetch the model's `model.safetensors` and pass it as `--weights`.
"""

import copy
import enum
from pathlib import Path
from typing import Annotated, Any

import timm
import torch
import typer
from matplotlib import cbook
from PIL import Image
from torch import Tensor, nn

import epifuse as ef
from epifuse.runtime.timing import Benchmark

Model = enum.StrEnum("Model", {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"})
DTYPE = torch.float16
TIMED_IMAGES = 64


def normalised(acc: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return acc * scale + bias


def activated(acc: Tensor, scale: Tensor, bias: Tensor, *shortcut: Tensor) -> Tensor:
    """The epilogue of a block's convolution: batch norm, the residual if there is one, and ReLU."""
    return sum(shortcut, normalised(acc, scale, bias)).relu()


class Folded:
    """A convolution with its batch norm, which is reduced to an fp32 scale and bias."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        self.weight = conv.weight.to(DTYPE, memory_format=torch.channels_last)
        self.geometry = {"stride": conv.stride, "padding": conv.padding}
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        self.args = [
            vector[:, None, None] for vector in (scale, norm.bias - norm.running_mean * scale)
        ]

    def __call__(self, x: Tensor, epilogue: Any) -> Tensor:
        return ef.conv2d(x, self.weight, epilogue, *self.args, **self.geometry)

    def stage(self, *shortcut: Tensor) -> ef.ConvStage:
        return ef.ConvStage(self.weight, activated, *self.args, *shortcut, **self.geometry)


class FusedBlock:
    """A residual block, whose main branch runs as one `ef.chain`."""

    def __init__(self, block: nn.Module) -> None:
        kinds = nn.Conv2d, nn.BatchNorm2d
        convs, norms = (
            [child for child in block.children() if type(child) is kind] for kind in kinds
        )
        *self.layers, self.last = map(Folded, convs, norms)
        self.downsample = block.downsample and Folded(*block.downsample)

    def __call__(self, x: Tensor) -> Tensor:
        shortcut = self.downsample(x, normalised) if self.downsample else x
        return ef.chain(x, *(layer.stage() for layer in self.layers), self.last.stage(shortcut))


class FusedResNet:
    """The inference pass of a timm ResNet, with fused convolutions."""

    def __init__(self, model: Any) -> None:
        self.stem, self.pool = Folded(model.conv1, model.bn1), model.maxpool
        self.head = copy.deepcopy(model.fc)
        stages = model.layer1, model.layer2, model.layer3, model.layer4
        self.blocks = [FusedBlock(block) for stage in stages for block in stage]

    def __call__(self, images: Tensor) -> Tensor:
        x = self.pool(self.stem(images, activated))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3), dtype=torch.float32))


@torch.inference_mode()
def main(
    photos: Annotated[
        list[Path] | None, typer.Argument(exists=True, help="Default: one of Matplotlib's.")
    ] = None,
    model: Annotated[Model, typer.Option(help="From timm.")] = Model.resnet50,
    weights: Annotated[Path | None, typer.Option(exists=True)] = None,
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source = {"file": str(weights)} if weights else None
    original = timm.create_model(model.value, pretrained=True, pretrained_cfg_overlay=source).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(model=original))
    photos = photos or [Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))]
    images = torch.stack([prepare(Image.open(path).convert("RGB")) for path in photos])
    expected = original(images)

    fused = FusedResNet(original.to(device))
    images = images.to(device, DTYPE, memory_format=torch.channels_last)
    logits, classes = fused(images).cpu(), timm.data.ImageNetInfo()
    for path, ours, theirs in zip(photos, logits.softmax(1), expected.softmax(1), strict=True):
        best = int(ours.argmax())
        name = classes.index_to_description(best)
        print(f"{path.name}: {name}, {ours[best]:.1%}. The model in fp32: {theirs[best]:.1%}")
    error = ((logits - expected).norm(dim=1) / expected.norm(dim=1)).max()
    print(f"Relative error of the worst photo's logits: {error:.1e}")
    if not torch.equal(logits.argmax(1), expected.argmax(1)):
        raise SystemExit("The predictions differ.")

    if device == "cuda":
        batch = images[torch.arange(TIMED_IMAGES) % len(images)]
        plain = original.to(DTYPE, memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark = True
        times = Benchmark(
            {"epifuse": lambda: fused(batch), "timm": lambda: plain(batch)}
        ).sustained()
        print(f"{TIMED_IMAGES} images on {torch.cuda.get_device_name()}, sustained:")
        for name, time_us in times.items():
            print(f"  {name:<8}{time_us / 1e3:6.2f} ms  {time_us / times['epifuse']:.2f}x")


if __name__ == "__main__":
    typer.run(main)
