"""Tables as people save them: CSV, TSV, Parquet and .xlsx. Only this package imports pyarrow and openpyxl."""

import importlib.util

from es.core.errors import InputError

if not all(map(importlib.util.find_spec, ("pyarrow", "openpyxl"))):
    raise InputError("tables need pyarrow and openpyxl: install the extra seedwise[tables]")
