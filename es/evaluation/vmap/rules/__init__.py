"""Batched forms of torch functions.

A rule takes the chunk and then the function's own arguments. It returns NotImplemented for a call that it does
not cover, which then runs under vmap on materialised members: slower, but always right.
"""

from es.evaluation.vmap.rules import convolution, layers, products, recurrent, views

RULES = products.RULES | convolution.RULES | recurrent.RULES | views.RULES | layers.RULES
