"""`ActivityES`: gradient estimates from noise on the outputs of layers, with forward passes only.

A generation (engine.py) begins with a clean pass, which is recorded (tape.py).
A *full probe* moves a layer's output and runs on to the loss (full.py, plan.py). The local estimator walks
down the tape instead (sweep.py), and probes each call by itself (rules.py, products.py). Either gives the gradient at
each layer's output, from which that of its weights follows (layers.py).
"""
