"""`ActivityES`: gradient estimates from noise on the outputs of layers, with forward passes only.

A generation (engine.py) begins with a clean pass, which is recorded (tape.py). One walk down that tape (sweep.py) gives
the gradient at each layer's output, from which that of its weights follows (layers.py). The local estimator probes each
call on the way by itself (rules.py, products.py). A *full probe* moves a layer's output and runs on to the loss
(full.py, plan.py).
"""
