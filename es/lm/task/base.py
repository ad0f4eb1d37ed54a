"""The model that a fine-tuning run starts from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from es.core import stages
from es.core.errors import InputError
from es.core.noise.philox import Key, Stream
from es.core.scopes import seeded
from es.data.task import Adapter, Pretrained
from es.lm import models as anatomy
from es.lm.models import labels_of, unwrapped
from es.lm.prompts import Encoding
from es.lm.settings import PromptSettings
from es.lm.task import adapters, pretrained
from es.lm.task import adapters as lora_sum
from es.lm.task import adapters as quantizing
from es.lm.task import base as last
from es.lm.task import pretrained as encoders


def picked(model: Any, last: int | str | None) -> list[nn.Module] | None:
    """Every module in that part, nested ones too. None stands for the whole model."""
    if last in (None, "all"):
        return None
    kind = type(anatomy.unwrapped(model)).__name__
    blocks = anatomy.blocks(model)
    if not blocks:
        raise InputError(f"--last {last} needs a list of blocks, and a {kind} has none: use --last all, with --freeze")
    if isinstance(last, int):
        if last > len(blocks):
            raise InputError(f"--last {last} is more than the {len(blocks)} blocks of this {kind}: give fewer, or all")
        return [layer for block in blocks[-last:] for layer in block.modules()]
    layers = [layer for part in anatomy.mlp_of(blocks[-1]) for layer in part.modules() if _has_a_matrix(layer)]
    if not layers:
        raise InputError(f"--last mlp needs an MLP in the last block, and a {kind} has none: use --last 1")
    return layers


def freeze_all_but(model: nn.Module, layers: list[nn.Module]) -> None:
    """What is frozen already stays so."""
    kept = {id(parameter) for layer in layers for parameter in layer.parameters()}
    for parameter in model.parameters():
        if id(parameter) not in kept:
            parameter.requires_grad_(False)


def _has_a_matrix(layer: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False))


_HEAD, _LORA, _TOKENS = 1, 2, 3  # their places in the stream of a model's random numbers


@dataclass(frozen=True)
class Base:
    name: str
    model: Any  # Only what is to be trained has `requires_grad`.
    tokenizer: Any
    labels: list[str] | None = None  # of an encoder's outputs, in order
    adapter: Adapter | None = None

    def as_pretrained(self, samples: Callable[[], list[dict[str, Any]]]) -> Pretrained:
        write = partial(pretrained.write_companions, self.model, self.tokenizer)
        if self.adapter is not None:
            write = partial(adapters.write_companions, self.model, self.tokenizer, self.labels)
        return Pretrained(self.name, write, samples, self.labels, self.adapter)


def load_base(settings: PromptSettings, labels: list[str] | None = None) -> Base:
    """`labels` are the file's choices, if all its rows have the same: an encoder gets an output for each."""
    name = str(settings.model)
    dtype = settings.dtype
    stages.announce(f"loading {name}")
    pretrained.import_transformers()
    with pretrained.loading(name, dtype):
        saved = adapters.find(name)
    if settings.quantize is not None and saved is None and settings.lora is None:
        raise InputError("--quantize is for a frozen base model: add --lora RANK, or give an adapter as --model")
    if saved is None:
        with pretrained.loading(name, dtype):
            model = _load_whole(name, settings, labels, saved)
            tokenizer = pretrained.load_tokenizer(name)
    else:
        if settings.lora is not None:
            raise InputError(f"{name} is an adapter already: drop --lora to train it further, or give its base model")
        with pretrained.loading(f"{saved.base_name}, the base of {name}", dtype):
            model = _load_whole(saved.base_name, settings, labels, saved)
        with pretrained.loading(name, dtype):
            tokenizer = pretrained.load_tokenizer(saved.tokenizer_name)

    is_encoder = encoders.is_encoder(model.config)
    if not is_encoder:
        _set_ends(model, encoding_of(tokenizer, settings))
    head = list(encoders.head_of(model)) if is_encoder else []
    picked = last.picked(model, settings.last)
    adapter = None
    if saved is not None:
        with pretrained.loading(name, dtype), seeded(Key(settings.seed, Stream.MODEL, parameter=_TOKENS)):
            adapters.fit_vocabulary(model, saved, tokenizer)
            model = adapters.with_saved(model, saved)
        with_embeddings = adapters.has_embeddings(model, saved.weights)
        adapter = Adapter(partial(adapters.weights, with_embeddings=with_embeddings), adapters.load_weights)
        picked = last.picked(model, settings.last)
    elif settings.lora is not None:
        with seeded(Key(settings.seed, Stream.MODEL, parameter=_LORA)):
            model = adapters.with_new_lora(model, settings.lora, picked, head)
        adapter = Adapter(adapters.weights, adapters.load_weights)
    if adapter is not None:
        lora_sum.install(model)
    if settings.quantize is not None:
        quantizing.quantize(model, settings.quantize)
    if picked is not None and settings.lora is None:
        last.freeze_all_but(model, [*picked, *map(unwrapped(model).get_submodule, head)])
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"the adapter {name} has no weights in the part that --last {settings.last} picks: use all")
    return Base(name, model, tokenizer, labels_of(model.config) if is_encoder else None, adapter)


def encoding_of(tokenizer: Any, settings: PromptSettings) -> Encoding:
    return Encoding(tokenizer, settings.chat, settings.chat_options)


def _set_ends(model: Any, encoding: Encoding) -> None:
    """So that the saved model stops where training does, also at an end of turn that its base does not know."""
    ends = encoding.ends(model)
    own = model.generation_config.eos_token_id
    if set(ends) - set(own if isinstance(own, list) else [own]):
        model.generation_config.eos_token_id = ends


def _load_whole(name: str, settings: PromptSettings, labels: list[str] | None, saved: adapters.Saved | None) -> Any:
    """The model without the adapter that has been `saved` for it, if there is one."""
    dtype = settings.dtype
    config = pretrained.read_config(name)
    if not encoders.is_encoder(config):
        return pretrained.load_writer(name, config, dtype)
    if settings.objective != "choice":
        raise InputError("it is an encoder, which classifies and cannot write: add --objective choice")
    if not labels:
        raise InputError(
            "it is an encoder, which has one output for each label, so all rows must have the same choices: "
            "use a model that writes text for this file"
        )
    if saved is not None and saved.config.task_type != "SEQ_CLS":
        raise InputError("it is an encoder, and the adapter has no classifier's head: its task_type is not SEQ_CLS")
    if saved is not None:
        labels = saved.ordered(labels)
        config.id2label = dict(enumerate(labels))
    model, new = encoders.load_classifier(name, config, dtype, labels)
    with seeded(Key(settings.seed, Stream.MODEL, parameter=_HEAD)):
        encoders.draw_anew(new)
    if new and saved is None:
        stages.announce(f"{name} has no head for these {len(labels)} labels, so it gets a new one")
    return model


def load_fine_tuned(settings: PromptSettings, load_other: Callable[[Any, Pretrained], None]) -> tuple[Any, Any]:
    """The model in the folder `settings.model`, ready for `generate`. `load_other` may give it other weights."""
    name = str(settings.model)
    with pretrained.loading(name, settings.dtype):
        adapter = adapters.find(name)
        labels = labels_of(pretrained.read_config(name)) if adapter is None else adapter.labels
    base = load_base(settings, labels)
    load_other(base.model, base.as_pretrained(samples=list))
    if settings.quantize is not None:
        quantizing.expand(base.model)
    if base.labels is None:
        unwrapped(base.model).generation_config = _decoding(base.model, base.tokenizer, settings)
    return base.model, base.tokenizer


def _decoding(model: Any, tokenizer: Any, settings: PromptSettings) -> Any:
    """With none of the penalties and forced tokens that the base model may ask for."""
    own = model.generation_config
    samples = bool(settings.temperature) and settings.samples is None
    return pretrained.import_transformers().GenerationConfig(
        bos_token_id=own.bos_token_id,
        eos_token_id=own.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        decoder_start_token_id=own.decoder_start_token_id,
        max_new_tokens=settings.max_new_tokens,
        stop_strings=[*settings.stops, *encoding_of(tokenizer, settings).stops()] or None,
        **({"do_sample": True, "temperature": settings.temperature, "top_k": 0} if samples else {}),
    )
