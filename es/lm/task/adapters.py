"""PEFT adapters: a new LoRA, or one from a folder, and the files that PEFT loads them from."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from es.core.errors import InputError, check_same, first_line
from es.core.members import from_members, is_tracing, member_numbers, per_member
from es.core.space.parameters import layout
from es.lm.models import OneDnnProducts
from es.lm.prefix_cache import is_trained
from es.lm.settings import run_in
from es.lm.task import adapters, pretrained
from es.lm.task import pretrained as encoders

_WEIGHTS = "adapter_model.safetensors"
_LABELS = "labels.json"  # PEFT's files do not say what the outputs of a classifier's head mean.
_import_peft = partial(pretrained.import_extra, "peft", "lora")


@dataclass(frozen=True)
class Saved:
    """An adapter in a folder or on the hub."""

    name: str
    config: Any
    weights: dict[str, torch.Tensor]

    @property
    def base_name(self) -> str:
        return _base_of(self.name)

    @property
    def tokenizer_name(self) -> str:
        return self.name if _file(self.name, "tokenizer_config.json") else self.base_name

    @property
    def labels(self) -> list[str] | None:
        """Those of its head, if it names them."""
        path = _file(self.name, _LABELS)
        return None if path is None else json.loads(path.read_bytes())

    def ordered(self, labels: list[str]) -> list[str]:
        """`labels` in the order of the outputs of its head."""
        if (own := self.labels) is None:
            return labels
        if (ordered := encoders.in_order_of(own, labels)) is None:
            raise InputError(f"its head is for the labels {own}, not {labels}: start from its base, with --lora")
        return ordered


def find(name: str) -> Saved | None:
    """None if `name` is not an adapter's."""
    folder = Path(name)
    if folder.is_absolute() and not folder.is_dir():
        return None
    if not pretrained.import_transformers().utils.find_adapter_config_file(name):
        return None
    config = _import_peft().PeftConfig.from_pretrained(name)
    if not config.base_model_name_or_path:
        raise InputError("its adapter_config.json names no base model: set base_model_name_or_path there")
    if (path := _file(name, _WEIGHTS)) is None:
        raise InputError(f"it is a PEFT adapter with no {_WEIGHTS}: save it again with save_pretrained")
    return Saved(name, config, safetensors.torch.load_file(path))


def _base_of(name: str) -> str:
    """A run names a base folder from where it was started, for PEFT. Its own settings lead there from anywhere."""
    base = _import_peft().PeftConfig.from_pretrained(name).base_model_name_or_path
    if base.startswith(".") and (run := run_in(Path(name))) is not None:
        start = Path(name, str(run.model)).resolve()
        found = Path(_base_of(str(start))) if (start / "adapter_config.json").is_file() else start
        if found.name == Path(base).name and found.is_dir():
            return str(found)
    return str(Path(base).resolve()) if base.startswith(".") or Path(base).is_dir() else base


def _file(name: str, file: str) -> Path | None:
    transformers = pretrained.import_transformers()
    found = transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return None if found is None else Path(found)


def fit_vocabulary(model: Any, saved: Saved, tokenizer: Any) -> None:
    """Give a base the embeddings of the tokens that its adapter has added. It draws from torch's global generator."""
    embeddings = model.get_input_embeddings()
    name = next(name for name, part in model.named_modules() if part is embeddings)
    own = re.compile(rf"\.{re.escape(name)}(\.base_layer|\.token_adapter\.base_layer)?\.weight$")
    sizes = [len(tensor) for key, tensor in saved.weights.items() if own.search(key)]
    if not sizes and any("trainable_tokens" in key for key in saved.weights):
        sizes = [max(len(tokenizer), len(embeddings.weight))]
    if sizes and sizes[0] != len(embeddings.weight):
        model.resize_token_embeddings(sizes[0], mean_resizing=False)


def with_saved(model: Any, saved: Saved) -> Any:
    config = copy.deepcopy(saved.config)
    config.inference_mode = False
    config.base_model_name_or_path = model.name_or_path
    adapted = _import_peft().get_peft_model(model, config).eval()
    load_weights(adapted, saved.weights, _WEIGHTS)
    return adapted


def with_new_lora(model: Any, rank: int, among: list[nn.Module] | None, head: list[str]) -> Any:
    """On the linear layers `among` these, or else on those of all blocks. It draws from torch's global generator.

    `head` names the parts of a classifier that are trained whole, and saved with the adapter.
    """
    peft = _import_peft()
    chosen = set(map(id, layers_of_blocks(model) if among is None else among))
    targets = {name: layer for name, layer in model.named_modules() if id(layer) in chosen and is_linear(layer)}
    if not targets:
        raise InputError(f"--lora finds no linear layer to adapt in this {type(model).__name__}: drop the flag")
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = peft.LoraConfig(
        task_type="SEQ_CLS" if head else task,
        r=rank,
        lora_alpha=rank,
        lora_dropout=0.0,
        target_modules=list(targets),
        modules_to_save=head or None,
        fan_in_fan_out=not any(isinstance(layer, nn.Linear) for layer in targets.values()),
    )
    try:
        return peft.get_peft_model(model, config).eval()
    except ValueError as error:
        raise InputError(f"--lora cannot adapt this {type(model).__name__}: {first_line(error)}") from None


def is_linear(layer: nn.Module) -> bool:
    """GPT-2 has linear layers of its own kind, whose matrices are transposed."""
    return isinstance(layer, nn.Linear | pretrained.import_transformers().pytorch_utils.Conv1D)


def layers_of_blocks(model: nn.Module) -> list[nn.Module]:
    """Every module in a list of modules: an encoder-decoder has two stacks of blocks."""
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList)]
    return [layer for stack in stacks for layer in stack.modules()]


def weights(model: Any, with_embeddings: bool = False) -> dict[str, torch.Tensor]:
    """What PEFT would save, under its names. The tensors are the model's own."""
    return _import_peft().get_peft_model_state_dict(model, save_embedding_layers=with_embeddings)


def has_embeddings(model: Any, tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether PEFT has saved more than the adapter, as it does with embeddings that may differ from the base's."""
    return tensors.keys() > weights(model).keys()


def load_weights(model: Any, tensors: Mapping[str, torch.Tensor], source: str) -> None:
    """PEFT alone would pass over tensors that are missing, and leave them random."""
    expected = weights(model, has_embeddings(model, tensors))
    cast = {name: tensor.to(expected.get(name, tensor).dtype) for name, tensor in tensors.items()}
    problem = f"{source} does not fit its adapter_config.json and base model"
    check_same(problem, layout(dict(sorted(cast.items()))), layout(dict(sorted(expected.items()))))
    _import_peft().set_peft_model_state_dict(model, cast)


def write_companions(model: Any, tokenizer: Any, labels: list[str] | None, folder: Path) -> None:
    config = copy.copy(model.active_peft_config)
    config.inference_mode = True
    for name, value in vars(config).items():
        if isinstance(value, set):  # Its order would differ between processes, and so would the file's checksum.
            setattr(config, name, sorted(value))
    if modules := getattr(config, "modules_to_save", None):
        config.modules_to_save = sorted(set(modules))  # PEFT adds a classifier's names each time that it loads one.
    if Path(base := config.base_model_name_or_path).is_absolute():
        config.base_model_name_or_path = os.path.join(os.curdir, os.path.relpath(base))  # noqa: PTH118 - Path drops the dot
    config.save_pretrained(folder)
    pretrained.write_text_settings(model, tokenizer, folder)
    if labels is not None:
        (folder / _LABELS).write_text(json.dumps(labels, ensure_ascii=False) + "\n", encoding="utf-8")


def install(model: Any) -> None:
    """On the plain LoRA layers of a PEFT model whose adapter will be neither merged nor switched off."""
    from peft.tuners import lora

    for layer in model.modules():
        if type(layer) is lora.Linear and not layer.lora_variant:
            [name] = layer.active_adapters
            if layer.lora_B[name].bias is None and not is_trained(layer.base_layer):
                layer.forward = partial(_forward, layer, name)


def _forward(layer: Any, name: str, x: Tensor) -> Tensor:
    down: nn.Linear = layer.lora_A[name]
    if len(member_numbers()) == 1 or is_tracing() or layer.training or x.dtype != down.weight.dtype:
        return type(layer).forward(layer, x)
    inputs = per_member(x)
    if inputs.stride(0) == 0:  # All members share it, and so the base layer's result.
        return type(layer).forward(layer, x)
    with OneDnnProducts():
        out = layer.base_layer(inputs).contiguous()
    narrow = per_member(down(x)).reshape(len(out), -1, down.out_features).to(out.dtype)
    up = per_member(layer.lora_B[name].weight).to(out.dtype)
    out.view(len(out), -1, out.shape[-1]).baddbmm_(narrow, up.mT, alpha=layer.scaling[name])
    return from_members(out)


_BLOCK = 64  # 4-bit weights that share a scale
_import_functional = partial(pretrained.import_extra, "bitsandbytes.functional", "quantize")


class _Int8(nn.Module):
    """With a scale for each row."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._dtype = like.dtype

    def right_inverse(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales, _ = _import_functional().int8_vectorwise_quant(matrix.float())
        return codes, scales

    def forward(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.to(self._dtype).mul_((scales / 127)[:, None])


class _NormalFloat4(nn.Module):
    """The NF4 of QLoRA (Dettmers et al. 2023)."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._dtype = like.dtype
        self._shape = like.shape

    def right_inverse(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        codes, state = _import_functional().quantize_4bit(matrix, blocksize=_BLOCK, quant_type="nf4")
        return codes, state.absmax

    def forward(self, codes: Tensor, scales: Tensor) -> Tensor:
        functional = _import_functional()
        state = functional.QuantState(scales, self._shape, blocksize=_BLOCK, quant_type="nf4", dtype=self._dtype)
        return functional.dequantize_4bit(codes, state)


@torch.no_grad()
def quantize(model: Any, kind: str) -> None:
    """The frozen linear layers of the blocks, in place. Call it while the whole adapter is trainable."""
    rounding = {"int8": _Int8, "4bit": _NormalFloat4}[kind]
    linear = filter(adapters.is_linear, dict.fromkeys(adapters.layers_of_blocks(model)))
    layers = [layer for layer in linear if not is_trained(layer)]
    if not layers:
        raise InputError("--quantize finds no linear layer in this model's blocks: drop the flag")
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", rounding(layer.get_parameter("weight")), unsafe=True)


def expand(model: Any) -> None:
    """Make ordinary parameters of the rounded matrices, so that an adapter can be merged into them."""
    for layer in [layer for layer in model.modules() if parametrize.is_parametrized(layer, "weight")]:
        parametrize.remove_parametrizations(layer, "weight")
        layer.weight = nn.Parameter(layer.weight, requires_grad=False)
