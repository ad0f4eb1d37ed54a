"""Loading a model by name or folder, and writing what `from_pretrained` needs beside its weights."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from es.core.errors import InputError, first_line, is_out_of_memory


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
