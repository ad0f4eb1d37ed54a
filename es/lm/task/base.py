"""The model that a fine-tune starts from: loading it by name or folder, and picking the part that is trained."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from es.core import stages
from es.core.errors import InputError, first_line, is_out_of_memory
from es.core.noise.philox import Key, Stream
from es.core.scopes import seeded
from es.data.task import Adapter, Pretrained
from es.lm import models
from es.lm.prompts import PromptEncoder
from es.lm.settings import PromptSettings
from es.lm.task import adapters, import_extra

_HEAD, _LORA, _TOKENS = 1, 2, 3  # their places in the stream of a model's random numbers
_HEAD_DEVIATION = 0.02  # of a new head's weights, as in BERT
_import_transformers = partial(import_extra, "transformers", "llm")


@dataclass(frozen=True)
class BaseModel:
    name: str
    model: Any  # Only what is to be trained has `requires_grad`.
    tokenizer: Any
    labels: list[str] | None  # of an encoder's outputs, in order
    adapter: Adapter | None

    def as_pretrained(self, samples: Callable[[], list[dict[str, Any]]]) -> Pretrained:
        return Pretrained(self.name, self._write_companions, samples, self.labels, self.adapter)

    def _write_companions(self, folder: Path) -> None:
        if self.adapter is None:
            self.model.config.save_pretrained(folder)
        else:
            adapters.write_config(self.model, self.labels, folder)
        if (generation := getattr(self.model, "generation_config", None)) is not None:
            generation.to_json_file(folder / "generation_config.json")  # save_pretrained refuses some published ones
        self.tokenizer.save_pretrained(folder)


def load_base(settings: PromptSettings, labels: list[str] | None = None) -> BaseModel:
    """`labels` are the file's choices, if all its rows have the same: an encoder gets an output for each."""
    name = str(settings.model)
    stages.announce(f"loading {name}")
    _import_transformers().logging.disable_progress_bar()
    with _loading(name, settings):
        saved = adapters.find(name)
    if settings.quantize is not None and saved is None and settings.lora is None:
        raise InputError("--quantize is for a frozen base model: add --lora RANK, or give an adapter as --model")
    if saved is not None and settings.lora is not None:
        raise InputError(f"{name} is an adapter already: drop --lora to train it further, or give its base model")
    with _loading(name if saved is None else f"{saved.base}, the base of {name}", settings):
        model = _load_whole(name if saved is None else saved.base, settings, labels, saved)
    with _loading(name, settings):
        tokenizer = _load_tokenizer(name if saved is None else saved.tokenizer)

    labels = models.labels_of(model.config) if models.is_classifier(model) else None
    if labels is None:  # The saved model must stop where training does, also at an end of turn that is new to it.
        ends = PromptEncoder(tokenizer, settings.chat, settings.chat_options).ends(model)
        own = model.generation_config.eos_token_id
        if set(ends) - set(own if isinstance(own, list) else [own]):
            model.generation_config.eos_token_id = ends
    head = [] if labels is None else _head_of(model)
    adapter = None
    if saved is not None:
        with _loading(name, settings), seeded(Key(settings.seed, Stream.MODEL, parameter=_TOKENS)):
            model, adapter = adapters.with_saved(model, saved, tokenizer)
    picked = last_layers(model, settings.last)
    if settings.lora is not None:
        with seeded(Key(settings.seed, Stream.MODEL, parameter=_LORA)):
            model, adapter = adapters.with_new_lora(model, settings.lora, picked, head)
    if settings.quantize is not None:
        adapters.quantize(model, settings.quantize)
    if picked is not None and settings.lora is None:
        freeze_all_but(model, [*picked, *map(models.unwrapped(model).get_submodule, head)])
    if not models.is_trained(model):
        raise InputError(f"the adapter {name} has no weights in the part that --last {settings.last} picks: use all")
    return BaseModel(name, model, tokenizer, labels, adapter)


def load_fine_tuned(settings: PromptSettings, load_other: Callable[[Any, Pretrained], None]) -> tuple[Any, Any]:
    """The model in the folder `settings.model`, ready for `generate`. `load_other` may give it other weights."""
    name, transformers = str(settings.model), _import_transformers()
    with _loading(name, settings):
        adapter = adapters.find(name)
        labels = models.labels_of(_read_config(name)) if adapter is None else adapter.labels
    base = load_base(settings, labels)
    load_other(base.model, base.as_pretrained(samples=list))
    if settings.quantize is not None:
        adapters.dequantize(base.model)
    if base.labels is None:  # It gets none of the penalties and forced tokens that the base model may ask for.
        own, samples = base.model.generation_config, bool(settings.temperature) and settings.samples is None
        turn_ends = PromptEncoder(base.tokenizer, settings.chat, settings.chat_options).stops()
        models.unwrapped(base.model).generation_config = transformers.GenerationConfig(
            bos_token_id=own.bos_token_id,
            eos_token_id=own.eos_token_id,
            pad_token_id=base.tokenizer.pad_token_id,
            decoder_start_token_id=own.decoder_start_token_id,
            max_new_tokens=settings.max_new_tokens,
            stop_strings=[*settings.stops, *turn_ends] or None,
            **({"do_sample": True, "temperature": settings.temperature, "top_k": 0} if samples else {}),
        )
    return base.model, base.tokenizer


def last_layers(model: Any, last: int | str | None) -> list[nn.Module] | None:
    """Every module in the part that `--last` picks, nested ones too. None stands for the whole model."""
    if last in (None, "all"):
        return None
    kind, blocks = type(models.unwrapped(model)).__name__, models.blocks(model)
    if not blocks:
        raise InputError(f"--last {last} needs a list of blocks, and a {kind} has none: use --last all, with --freeze")
    if isinstance(last, int):
        if last > len(blocks):
            raise InputError(f"--last {last} is more than the {len(blocks)} blocks of this {kind}: give fewer, or all")
        return [layer for block in blocks[-last:] for layer in block.modules()]
    inside = [layer for part in models.mlp_of(blocks[-1]) for layer in part.modules()]
    if not inside:
        raise InputError(f"--last mlp needs an MLP in the last block, and a {kind} has none: use --last 1")
    return [layer for layer in inside if models.has_matrix(layer, recurse=False)]


def freeze_all_but(model: nn.Module, layers: list[nn.Module]) -> None:
    """What is frozen already stays so."""
    for parameter in set(model.parameters()).difference(*(layer.parameters() for layer in layers)):
        parameter.requires_grad_(False)


@contextmanager
def _loading(name: str, settings: PromptSettings) -> Iterator[None]:
    """Within it, any error becomes one line that names the model."""
    try:
        yield
    except Exception as error:  # The hub, the file formats and the tokenizers each have errors of their own.
        cause = first_line(error)
        if is_out_of_memory(error):
            remedy = "use a smaller model, or fewer workers on this host"
            cause = f"there is not enough memory for it in {settings.dtype}; {remedy}"
        raise InputError(f"cannot load model {name}: {cause}") from None


def _read_config(name: str) -> Any:
    if Path(name).is_absolute() and not Path(name, "config.json").is_file():
        raise InputError("it is not a folder with a config.json")
    return _import_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)


def _load_tokenizer(name: str) -> Any:
    tokenizer = _import_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError("it has no tokenizer files")
    return tokenizer


def _load_whole(
    name: str, settings: PromptSettings, labels: list[str] | None, saved: adapters.SavedAdapter | None
) -> Any:
    """The model without the adapter that has been `saved` for it, if there is one."""
    transformers, config = _import_transformers(), _read_config(name)
    if config.is_encoder_decoder:
        return _load_weights(transformers.AutoModelForSeq2SeqLM, name, settings.dtype)[0]
    of_encoders = transformers.MODEL_FOR_MASKED_LM_MAPPING, transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if getattr(config, "is_decoder", False) or not all(type(config) in kinds for kinds in of_encoders):
        return _load_weights(transformers.AutoModelForCausalLM, name, settings.dtype)[0]
    if settings.objective != "choice":
        raise InputError("it is an encoder, which classifies and cannot write: add --objective choice")
    if not labels:
        raise InputError(
            "it is an encoder, which has one output for each label, so all rows must have the same choices: "
            "use a model that writes text for this file"
        )
    if saved is not None:
        if saved.config.task_type != "SEQ_CLS":
            raise InputError("it is an encoder, and the adapter has no classifier's head: its task_type is not SEQ_CLS")
        if (ordered := _in_order_of(saved.labels or labels, labels)) is None:
            raise InputError(
                f"its head is for the labels {saved.labels}, not {labels}: start from its base, with --lora"
            )
        config.id2label = dict(enumerate(ordered))
    model, new_layers = _load_classifier(name, config, settings.dtype, labels)
    with seeded(Key(settings.seed, Stream.MODEL, parameter=_HEAD)):
        for layer in new_layers:
            nn.init.normal_(layer.weight, std=_HEAD_DEVIATION)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    if new_layers and saved is None:
        stages.announce(f"{name} has no head for these {len(labels)} labels, so it gets a new one")
    return model


def _load_weights(kind: Any, name: str, dtype: str, **options: Any) -> tuple[Any, list[str]]:
    """The model, and the tensors of a classifier's head that its files lack. None of the model's own code is run."""
    model, report = kind.from_pretrained(
        name,
        dtype=getattr(torch, dtype),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    missing = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    in_head = tuple(f"{part}." for part in _head_of(model)) if models.is_classifier(model) else ()
    if needed := [key for key in missing if not key.startswith(in_head)]:
        raise InputError(
            f"its files lack {len(needed)} of the tensors of a {type(model).__name__}, such as {needed[0]}, or have "
            "them in other shapes, so they would be random; give a whole language model with its own config.json"
        )
    return model.eval().requires_grad_(True), missing


def _load_classifier(name: str, config: Any, dtype: str, labels: list[str]) -> tuple[Any, list[nn.Linear]]:
    """The model, and those of its layers that have no weights for these labels."""
    transformers = _import_transformers()
    kept = _in_order_of(models.labels_of(config), labels)
    config.id2label = dict(enumerate(kept or labels))
    config.label2id = {label: output for output, label in config.id2label.items()}
    config.problem_type = "single_label_classification"
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would list the head's tensors, as if something had gone wrong.
    try:
        model, missing = _load_weights(transformers.AutoModelForSequenceClassification, name, dtype, config=config)
    finally:
        transformers.logging.set_verbosity(verbosity)
    linear = {key: layer for key, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    new = [layer for key, layer in linear.items() if f"{key}.weight" in missing]
    output = [layer for layer in linear.values() if layer.out_features == len(labels)][-1]
    return model, [*new, output] if kept is None and output not in new else new


def _in_order_of(own: list[str], labels: list[str]) -> list[str] | None:
    """`labels` in the order of a head whose outputs are named `own`. None if that head is for something else."""
    if own == [f"LABEL_{output}" for output in range(len(labels))]:
        return labels
    if sorted(own) == sorted(labels):
        return own
    by_folded = {label.casefold(): label for label in labels}
    if len(by_folded) == len(labels) and sorted(by_folded) == sorted(label.casefold() for label in own):
        return [by_folded[label.casefold()] for label in own]
    return None


def _head_of(model: Any) -> list[str]:
    """The names of what comes after the blocks of a classifier: the pooler, and all that is outside the encoder."""
    parts = {name: part for name, part in model.named_children() if part is not model.base_model}
    if (pooler := getattr(model.base_model, "pooler", None)) is not None:
        parts[f"{model.base_model_prefix}.pooler"] = pooler
    return [name for name, part in parts.items() if list(part.parameters())]
