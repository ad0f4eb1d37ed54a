"""Loading a model by name or folder, and writing what `from_pretrained` needs beside its weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from es.errors import InputError, first_line, is_out_of_memory


def load(name: str, dtype: str) -> tuple[Any, Any]:
    """The model and its tokenizer. Weights come from safetensors only, and no code of the model's own is run."""
    try:
        import transformers
    except ImportError:
        raise InputError("language models need transformers: install the extra seedwise[llm]") from None
    transformers.logging.disable_progress_bar()
    try:
        return _load(transformers, name, dtype)
    except Exception as error:  # the hub, the file formats and the tokenizers each have errors of their own
        cause = first_line(error)
        if is_out_of_memory(error):
            cause = f"there is not enough memory for it in {dtype}; use a smaller model, or fewer workers on this host"
        raise InputError(f"cannot load model {name}: {cause}") from None


def _load(transformers: Any, name: str, dtype: str) -> tuple[Any, Any]:
    folder = Path(name)
    if (folder.is_dir() or not folder.is_absolute()) and transformers.utils.find_adapter_config_file(name):
        raise InputError(
            "it is a PEFT adapter, and only whole models can be fine-tuned; merge it into its base with "
            "merge_and_unload(), save that, and give the new folder"
        )
    if folder.is_absolute() and not (folder / "config.json").is_file():
        raise InputError("it is not a folder with a config.json")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        dtype=getattr(torch, dtype),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    misshapen = [key for key, *_ in report["mismatched_keys"]]
    if missing := sorted([*report["missing_keys"], *misshapen]):
        raise InputError(
            f"its files lack {len(missing)} of the tensors of a {type(model).__name__}, such as {missing[0]}, or have "
            "them in other shapes, so they would be random; give a whole causal language model with its own config.json"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError("it has no tokenizer files")
    return model.eval().requires_grad_(True), tokenizer


def write_companions(model: Any, tokenizer: Any, folder: Path) -> None:
    model.config.save_pretrained(folder)
    if (settings := getattr(model, "generation_config", None)) is not None:
        settings.to_json_file(folder / "generation_config.json")  # save_pretrained refuses some published ones
    tokenizer.save_pretrained(folder)
