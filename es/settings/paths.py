"""Settings that name files. Paths are made absolute, so that a run can be resumed and evaluated from anywhere."""

from __future__ import annotations

from pathlib import Path

USER_MODULE = "_seedwise_user_"  # begins the name of the module that a reference's file is run as


def is_reference(text: str) -> bool:
    """Whether this has the form FILE.py:NAME."""
    file, _, name = text.rpartition(":")
    return file.endswith(".py") and name.isidentifier()


def anchor_path(path: str, folder: Path) -> str:
    return str((folder / Path(path).expanduser()).resolve())


def anchor_reference(text: str, folder: Path) -> str:
    """Anything but FILE.py:NAME is a name, and stays as it is."""
    return anchor_path(text, folder) if is_reference(text) else text


def anchor_model(model: str, folder: Path) -> str:
    """A name on the Hugging Face hub can look like a path, so a folder must show that it is a model's."""
    has_config = any((folder / model[:255] / name).is_file() for name in ("config.json", "adapter_config.json"))
    if is_reference(model) or model.startswith((".", "~")) or has_config:
        return anchor_path(model, folder)
    return model
