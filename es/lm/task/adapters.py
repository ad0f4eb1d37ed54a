"""PEFT adapters: a new LoRA or one from a folder, the files that PEFT loads them from, and a quantized base."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from es.core.errors import InputError, check_same, first_line
from es.core.members import from_members, is_tracing, member_numbers, per_member
from es.core.space.parameters import layout
from es.data.task import Adapter
from es.lm.models import OneDnnLinear, is_trained
from es.lm.settings import run_in
from es.lm.task import import_extra

_WEIGHTS = "adapter_model.safetensors"
_LABELS = "labels.json"  # PEFT's files do not say what the outputs of a classifier's head mean.
_BLOCK = 64  # 4-bit weights that share a scale
_import_peft = partial(import_extra, "peft", "lora")
_import_bitsandbytes = partial(import_extra, "bitsandbytes.functional", "quantize")


class SavedAdapter(NamedTuple):
    config: Any
    weights: dict[str, Tensor]
    base: str  # a name or a folder, as is the next
    tokenizer: str
    labels: list[str] | None  # those of its head, if it names them


def find(name: str) -> SavedAdapter | None:
    """The adapter in a folder or on the hub. None if `name` is not an adapter's."""
    from transformers import utils

    if (Path(name).is_absolute() and not Path(name).is_dir()) or not utils.find_adapter_config_file(name):
        return None
    config = _import_peft().PeftConfig.from_pretrained(name)
    if not config.base_model_name_or_path:
        raise InputError("its adapter_config.json names no base model: set base_model_name_or_path there")
    file = partial(utils.cached_file, name, _raise_exceptions_for_missing_entries=False)
    if (weights := file(_WEIGHTS)) is None:
        raise InputError(f"it is a PEFT adapter with no {_WEIGHTS}: save it again with save_pretrained")
    base = _base_of(name)
    tokenizer = name if file("tokenizer_config.json") else base
    labels = json.loads(Path(path).read_bytes()) if (path := file(_LABELS)) else None
    return SavedAdapter(config, safetensors.torch.load_file(weights), base, tokenizer, labels)


def _base_of(name: str) -> str:
    """A run names a base folder from where it was started, for PEFT. Its own settings lead there from anywhere."""
    base = _import_peft().PeftConfig.from_pretrained(name).base_model_name_or_path
    if base.startswith(".") and (run := run_in(Path(name))) is not None:
        start = Path(name, str(run.model)).resolve()
        found = Path(_base_of(str(start))) if (start / "adapter_config.json").is_file() else start
        if found.name == Path(base).name and found.is_dir():
            return str(found)
    return str(Path(base).resolve()) if base.startswith(".") or Path(base).is_dir() else base


def with_saved(model: Any, saved: SavedAdapter, tokenizer: Any) -> tuple[Any, Adapter]:
    """The base first gets embeddings for the tokens that the adapter has added, from torch's global generator."""
    embeddings = model.get_input_embeddings()
    name = next(name for name, part in model.named_modules() if part is embeddings)
    own = re.compile(rf"\.{re.escape(name)}(\.base_layer|\.token_adapter\.base_layer)?\.weight$")
    sizes = [len(tensor) for key, tensor in saved.weights.items() if own.search(key)]
    if not sizes and any("trainable_tokens" in key for key in saved.weights):
        sizes = [max(len(tokenizer), len(embeddings.weight))]
    if sizes and sizes[0] != len(embeddings.weight):
        model.resize_token_embeddings(sizes[0], mean_resizing=False)

    saved.config.inference_mode = False
    saved.config.base_model_name_or_path = model.name_or_path
    model = _adapted(model, saved.config)
    _load_weights(model, saved.weights, _WEIGHTS)
    return model, Adapter(partial(_weights, with_embeddings=_has_embeddings(model, saved.weights)), _load_weights)


def with_new_lora(model: Any, rank: int, among: list[nn.Module] | None, head: list[str]) -> tuple[Any, Adapter]:
    """On the linear layers `among` these, or else on those of all blocks. It draws from torch's global generator.

    `head` names the parts of a classifier that are trained whole, and saved with the adapter.
    """
    targets = {name: layer for name, layer in _linear_layers(model).items() if among is None or layer in among}
    if not targets:
        raise InputError(f"--lora finds no linear layer to adapt in this {type(model).__name__}: drop the flag")
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = _import_peft().LoraConfig(
        task_type="SEQ_CLS" if head else task,
        r=rank,
        lora_alpha=rank,
        lora_dropout=0.0,
        target_modules=list(targets),
        modules_to_save=head or None,
        fan_in_fan_out=not any(isinstance(layer, nn.Linear) for layer in targets.values()),
    )
    try:
        return _adapted(model, config), Adapter(_weights, _load_weights)
    except ValueError as error:
        raise InputError(f"--lora cannot adapt this {type(model).__name__}: {first_line(error)}") from None


def _adapted(model: Any, config: Any) -> Any:
    """Its plain LoRA layers get `_fused_lora`, so the adapter must be neither merged nor switched off in a run."""
    peft = _import_peft()
    model = peft.get_peft_model(model, config).eval()
    for layer in model.modules():
        if type(layer) is peft.tuners.lora.Linear and not layer.lora_variant:
            [name] = layer.active_adapters
            if layer.lora_B[name].bias is None and not is_trained(layer.base_layer):
                layer.forward = partial(_fused_lora, layer, name)
    return model


def _fused_lora(layer: Any, name: str, x: Tensor) -> Tensor:
    """A quicker pass through a LoRA layer, for a chunk of members.

    PEFT writes the adapter's output, scales it and adds it: three trips through a tensor as large as the layer's
    output. Here it is added in place, in one. Any other pass is PEFT's own, as is the one that members are checked by.
    """
    down: nn.Linear = layer.lora_A[name]
    if len(member_numbers()) == 1 or is_tracing() or layer.training or x.dtype != down.weight.dtype:
        return type(layer).forward(layer, x)
    inputs = per_member(x)
    if inputs.stride(0) == 0:  # All members share it, and so the base layer's result.
        return type(layer).forward(layer, x)
    with OneDnnLinear():
        out = layer.base_layer(inputs).contiguous()
    narrow = per_member(down(x)).reshape(len(out), -1, down.out_features).to(out.dtype)
    up = per_member(layer.lora_B[name].weight).to(out.dtype)
    out.view(len(out), -1, out.shape[-1]).baddbmm_(narrow, up.mT, alpha=layer.scaling[name])
    return from_members(out)


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those in any list of modules, by name: an encoder-decoder has two stacks of blocks."""
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer, whose matrix is transposed

    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList)]
    inside = {layer for stack in stacks for layer in stack.modules() if isinstance(layer, nn.Linear | Conv1D)}
    return {name: layer for name, layer in model.named_modules() if layer in inside}


def _weights(model: Any, with_embeddings: bool = False) -> dict[str, Tensor]:
    """What PEFT would save, under its names. The tensors are the model's own."""
    return _import_peft().get_peft_model_state_dict(model, save_embedding_layers=with_embeddings)


def _has_embeddings(model: Any, tensors: Mapping[str, Tensor]) -> bool:
    """Whether PEFT has saved more than the adapter, as it does with embeddings that may differ from the base's."""
    return tensors.keys() > _weights(model).keys()


def _load_weights(model: Any, tensors: Mapping[str, Tensor], source: str) -> None:
    """PEFT alone would pass over tensors that are missing, and leave them random."""
    expected = _weights(model, _has_embeddings(model, tensors))
    cast = {name: tensor.to(expected.get(name, tensor).dtype) for name, tensor in tensors.items()}
    problem = f"{source} does not fit its adapter_config.json and base model"
    check_same(problem, layout(dict(sorted(cast.items()))), layout(dict(sorted(expected.items()))))
    _import_peft().set_peft_model_state_dict(model, cast)


def write_config(model: Any, labels: list[str] | None, folder: Path) -> None:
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
    if labels is not None:
        (folder / _LABELS).write_text(json.dumps(labels, ensure_ascii=False) + "\n", encoding="utf-8")


class _QuantizedWeight(nn.Module):
    """A matrix in "int8" with a scale for each row, or else in the NF4 of QLoRA (Dettmers et al. 2023).

    bitsandbytes' own layers have kernels that cannot run under vmap. So each layer stays as it is, and its matrix is
    expanded for as long as a pass needs it.
    """

    def __init__(self, kind: str, like: Tensor) -> None:
        super().__init__()
        self._kind, self._dtype, self._shape = kind, like.dtype, like.shape

    def right_inverse(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        if self._kind == "int8":
            return _import_bitsandbytes().int8_vectorwise_quant(matrix.float())[:2]
        codes, state = _import_bitsandbytes().quantize_4bit(matrix, blocksize=_BLOCK, quant_type="nf4")
        return codes, state.absmax

    def forward(self, codes: Tensor, scales: Tensor) -> Tensor:
        if self._kind == "int8":
            return codes.to(self._dtype).mul_((scales / 127)[:, None])
        functional = _import_bitsandbytes()
        state = functional.QuantState(scales, self._shape, blocksize=_BLOCK, quant_type="nf4", dtype=self._dtype)
        return functional.dequantize_4bit(codes, state)


@torch.no_grad()
def quantize(model: Any, kind: str) -> None:
    """The frozen linear layers of the blocks, in place. Call it while the whole adapter is trainable."""
    layers = [layer for layer in _linear_layers(model).values() if not is_trained(layer)]
    if not layers:
        raise InputError("--quantize finds no linear layer in this model's blocks: drop the flag")
    for layer in layers:
        quantized = _QuantizedWeight(kind, layer.get_parameter("weight"))
        parametrize.register_parametrization(layer, "weight", quantized, unsafe=True)


def dequantize(model: Any) -> None:
    """Make ordinary parameters of the rounded matrices, so that an adapter can be merged into them."""
    for layer in [layer for layer in model.modules() if parametrize.is_parametrized(layer, "weight")]:
        parametrize.remove_parametrizations(layer, "weight")
        layer.weight = nn.Parameter(layer.weight, requires_grad=False)
