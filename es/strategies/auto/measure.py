"""ALIAS: the old form of `Outlook`. When its last use has gone, `__init__.py` becomes es/strategies/auto.py."""

from typing import Any

from es.strategies import auto


def Outlook(steps: float, seconds: float, schedule: Any, fine_tunes: bool) -> auto.Outlook:  # ALIAS
    return auto.Outlook(steps, seconds, auto.mean_square(schedule), fine_tunes)
