"""Runs `backprop-baseline` in the folder argv[1], once for each later argument, in one job."""

import os
import sys

import torch.distributed

from backprop_baseline.cli import main

os.chdir(sys.argv[1])
torch.distributed.destroy_process_group = lambda: None  # The next command uses it too.
for words in sys.argv[2:]:
    assert main(words.split()) == 0, words
