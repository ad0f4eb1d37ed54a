"""Loading a model by name or folder, and writing what `from_pretrained` needs beside its weights."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from es.core.errors import InputError, first_line, is_out_of_memory
from es.lm.models import labels_of
from es.lm.task import pretrained


def import_extra(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"this needs the package {name}: install the extra seedwise[{extra}]") from None


def import_transformers() -> Any:
    transformers = import_extra("transformers", "llm")
    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def loading(name: str, dtype: str) -> Iterator[None]:
    """Within it, any error becomes one line that names the model."""
    try:
        yield
    except Exception as error:  # the hub, the file formats and the tokenizers each have errors of their own
        cause = first_line(error)
        if is_out_of_memory(error):
            cause = f"there is not enough memory for it in {dtype}; use a smaller model, or fewer workers on this host"
        raise InputError(f"cannot load model {name}: {cause}") from None


def load(name: str, dtype: str) -> tuple[Any, Any]:
    """A whole model that writes text, and its tokenizer."""
    import_transformers()
    with loading(name, dtype):
        return load_writer(name, read_config(name), dtype), load_tokenizer(name)


def read_config(name: str) -> Any:
    folder = Path(name)
    if folder.is_absolute() and not (folder / "config.json").is_file():
        raise InputError("it is not a folder with a config.json")
    return import_transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_writer(name: str, config: Any, dtype: str) -> Any:
    """A causal model or an encoder-decoder."""
    transformers = import_transformers()
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model, missing = load_weights(kind, name, dtype)
    check_whole(model, missing)
    return model


def load_weights(kind: Any, name: str, dtype: str, **options: Any) -> tuple[Any, list[str]]:
    """The model, and the tensors that its files do not have. Only safetensors are read, and none of its code is run."""
    model, report = kind.from_pretrained(
        name,
        dtype=getattr(torch, dtype),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    return model.eval().requires_grad_(True), sorted([*report["missing_keys"], *misshapen])


def check_whole(model: Any, missing: list[str]) -> None:
    if missing:
        raise InputError(
            f"its files lack {len(missing)} of the tensors of a {type(model).__name__}, such as {missing[0]}, or have "
            "them in other shapes, so they would be random; give a whole language model with its own config.json"
        )


def load_tokenizer(name: str) -> Any:
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError("it has no tokenizer files")
    return tokenizer


def write_companions(model: Any, tokenizer: Any, folder: Path) -> None:
    model.config.save_pretrained(folder)
    write_text_settings(model, tokenizer, folder)


def write_text_settings(model: Any, tokenizer: Any, folder: Path) -> None:
    """How texts become tokens, and where they end."""
    if (settings := getattr(model, "generation_config", None)) is not None:
        settings.to_json_file(folder / "generation_config.json")  # save_pretrained refuses some published ones
    tokenizer.save_pretrained(folder)


_INITIAL_DEVIATION = 0.02  # as BERT's


def is_encoder(config: Any) -> bool:
    """Whether its kind of model reads in both directions, and this one has not been made into a decoder."""
    transformers = pretrained.import_transformers()
    if config.is_encoder_decoder or getattr(config, "is_decoder", False):
        return False
    kind = type(config)
    return (
        kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
        and kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    )


def generic_labels(count: int) -> list[str]:
    return [f"LABEL_{output}" for output in range(count)]


def in_order_of(own: list[str], labels: list[str]) -> list[str] | None:
    """`labels` in the order of a head whose outputs are named `own`. None if that head is for something else."""
    if own == generic_labels(len(labels)):
        return labels
    if sorted(own) == sorted(labels):
        return own
    by_folded = {label.casefold(): label for label in labels}
    if len(by_folded) == len(labels) and sorted(by_folded) == sorted(label.casefold() for label in own):
        return [by_folded[label.casefold()] for label in own]
    return None


def load_classifier(name: str, config: Any, dtype: str, labels: list[str]) -> tuple[Any, list[nn.Module]]:
    """The model, and those of its layers that have no weights for these labels."""
    transformers = pretrained.import_transformers()
    kept = in_order_of(labels_of(config), labels)
    config.id2label = dict(enumerate(kept or labels))
    config.label2id = {label: output for output, label in config.id2label.items()}
    config.problem_type = "single_label_classification"
    with _without_report(transformers):
        model, missing = pretrained.load_weights(
            transformers.AutoModelForSequenceClassification, name, dtype, config=config
        )
    in_head = tuple(f"{part}." for part in head_of(model))
    pretrained.check_whole(model, [key for key in missing if not key.startswith(in_head)])

    linear = {key: layer for key, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    new: list[nn.Module] = [layer for key, layer in linear.items() if f"{key}.weight" in missing]
    output = [layer for layer in linear.values() if layer.out_features == len(labels)][-1]
    if kept is None and output not in new:
        new.append(output)
    return model, new


def draw_anew(layers: list[nn.Module]) -> None:
    for layer in layers:
        for parameter in layer.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=_INITIAL_DEVIATION)
            else:
                nn.init.zeros_(parameter)


def head_of(model: Any) -> dict[str, nn.Module]:
    """What comes after the blocks of a classifier, by name: the pooler, and all that is outside the encoder."""
    parts = {name: part for name, part in model.named_children() if part is not model.base_model}
    if (pooler := getattr(model.base_model, "pooler", None)) is not None:
        parts[f"{model.base_model_prefix}.pooler"] = pooler
    return {name: part for name, part in parts.items() if list(part.parameters())}


@contextmanager
def _without_report(transformers: Any) -> Iterator[None]:
    """transformers would print a table of the head's tensors, as if something had gone wrong."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
