"""`es.load_pretrained`: the model of a fine-tune's folder, as it was tested."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from es.core.errors import InputError
from es.lm.anatomy import labels_of, unwrapped
from es.lm.settings import PromptSettings, run_in
from es.lm.task import adapters, pretrained, quantizing
from es.lm.task.base import encoding_of, load_base
from es.run.folder import load_weights


def load_pretrained(folder: str | os.PathLike[str], *, best: bool = False) -> tuple[Any, Any]:
    """The last or `best` model of a run of `es train FILE.jsonl`, and its tokenizer. An adapter gives a PEFT model.

    The base is rounded as `--quantize` rounded it, and `generate` decodes and stops as the run's test did.
    """
    path = Path(folder).resolve()
    run = run_in(path)
    if run is None or not run.task.lower().endswith(".jsonl"):
        raise InputError(f"{folder} is not the folder of a fine-tune: give the --out of es train FILE.jsonl")
    settings = run.without("lora", "last") | PromptSettings(model=str(path))
    with pretrained.loading(str(path), settings.dtype or "float32"):
        adapter = adapters.find(str(path))
        labels = labels_of(pretrained.read_config(str(path))) if adapter is None else adapter.labels
    base = load_base(settings, labels)
    if best:
        load_weights(path, base.model, base.as_pretrained(samples=list), the_best=True)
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
