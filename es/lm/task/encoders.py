"""Encoders, such as BERT, as classifiers with an output for each label."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from es.lm.models import labels_of
from es.lm.task import pretrained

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
