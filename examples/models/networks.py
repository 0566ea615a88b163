"""ResNet and DETR as plain PyTorch over their published weights, so that exporting them needs no model library."""

import math
import warnings
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional


class Pretrained(torch.nn.Module):
    def __init__(self, repository: str) -> None:
        super().__init__()
        for name, tensor in load_file(hf_hub_download(repository, "model.safetensors")).items():
            self.register_buffer(name.replace(".", "/"), tensor)

    def has(self, layer: str) -> bool:
        return hasattr(self, f"{layer}/weight")

    def of(self, layer: str, *names: str) -> list[Tensor]:
        return [getattr(self, f"{layer}/{name}") for name in names or ("weight", "bias")]

    def convolve(self, x: Tensor, convolution: str, norm: str, stride: int = 1) -> Tensor:
        [weight] = self.of(convolution, "weight")
        x = functional.conv2d(x, weight, None, stride, int(weight.shape[-1]) // 2)
        return functional.batch_norm(x, *self.of(norm, "running_mean", "running_var", "weight", "bias"))

    def resnet(self, x: Tensor, root: str, depths: tuple[int, ...]) -> Tensor:
        x = functional.max_pool2d(self.convolve(x, f"{root}conv1", f"{root}bn1", 2).relu(), 3, 2, 1)
        for stage, depth in enumerate(depths, 1):
            for number in range(depth):
                x = self.block(x, f"{root}layer{stage}/{number}", 2 if stage > 1 and number == 0 else 1)
        return x

    def block(self, x: Tensor, at: str, stride: int) -> Tensor:
        """Of two convolutions or of three. The last but one has the stride."""
        count = 3 if self.has(f"{at}/conv3") else 2
        y = x
        for step in range(1, count + 1):
            y = self.convolve(y, f"{at}/conv{step}", f"{at}/bn{step}", stride if step == count - 1 else 1)
            y = y.relu() if step < count else y
        if self.has(f"{at}/downsample/0"):
            x = self.convolve(x, f"{at}/downsample/0", f"{at}/downsample/1", stride)
        return (x + y).relu()


class ResNet18(Pretrained):
    def __init__(self) -> None:
        super().__init__("timm/resnet18.a1_in1k")

    def forward(self, image: Tensor) -> Tensor:
        return functional.linear(self.resnet(image, "", (2, 2, 2, 2)).mean((2, 3)), *self.of("fc"))


class Detr(Pretrained):
    """For one image at a time."""

    def __init__(self) -> None:
        super().__init__("facebook/detr-resnet-50")

    def linear(self, x: Tensor, layer: str) -> Tensor:
        return functional.linear(x, *self.of(layer))

    def norm(self, x: Tensor, layer: str) -> Tensor:
        return functional.layer_norm(x, (256,), *self.of(layer))

    def attend(self, x: Tensor, layer: str, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        q, k, v = (
            self.linear(each, f"{layer}/{name}_proj").reshape(-1, 8, 32).transpose(0, 1)
            for name, each in zip("qkv", (query, key, value), strict=True)
        )
        mixed = ((q @ k.transpose(1, 2)) / math.sqrt(32)).softmax(-1) @ v
        return self.norm(
            x + self.linear(mixed.transpose(0, 1).flatten(1), f"{layer}/out_proj"), f"{layer}_layer_norm"
        )

    def feed_forward(self, x: Tensor, at: str) -> Tensor:
        return self.norm(
            x + self.linear(self.linear(x, f"{at}/fc1").relu(), f"{at}/fc2"), f"{at}/final_layer_norm"
        )

    @staticmethod
    def positions(rows: int, columns: int) -> Tensor:
        def waves(count: int) -> Tensor:
            angles = (
                torch.arange(1, count + 1)[:, None] * (2 * math.pi / count) / 10000 ** (torch.arange(64) / 64)
            )
            return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

        return torch.cat([waves(rows).repeat_interleave(columns, 0), waves(columns).repeat(rows, 1)], 1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        features = self.resnet(image, "model/backbone/conv_encoder/model/", (3, 4, 6, 3))
        places = self.positions(*map(int, features.shape[2:]))
        memory = functional.conv2d(features, *self.of("model/input_projection"))[0].flatten(1).transpose(0, 1)
        for at in (f"model/encoder/layers/{number}" for number in range(6)):
            memory = self.feed_forward(
                self.attend(memory, f"{at}/self_attn", memory + places, memory + places, memory), at
            )
        [queries] = self.of("model/query_position_embeddings", "weight")
        x = torch.zeros_like(queries)
        for at in (f"model/decoder/layers/{number}" for number in range(6)):
            x = self.attend(x, f"{at}/self_attn", x + queries, x + queries, x)
            x = self.feed_forward(
                self.attend(x, f"{at}/encoder_attn", x + queries, memory + places, memory), at
            )
        boxes = x = self.norm(x, "model/decoder/layernorm")[None]
        for number in range(3):
            boxes = self.linear(boxes.relu() if number else boxes, f"bbox_predictor/layers/{number}")
        return self.linear(x, "class_labels_classifier"), boxes.sigmoid()


def export(
    network: torch.nn.Module, shape: list[int], outputs: list[str], path: Path, *, is_batched: bool
) -> None:
    batches = {name: {0: "batch"} for name in ("image", *outputs)} if is_batched else None
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            network.eval(),
            (torch.zeros(shape),),
            path,
            input_names=["image"],
            output_names=outputs,
            dynamic_axes=batches,
            dynamo=False,
        )
