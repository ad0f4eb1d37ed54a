"""`es report`: run folders as one HTML page. It needs neither torch nor the runs' data."""
