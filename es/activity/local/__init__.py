"""The local estimator: credit is carried down the pass, and each call is probed against the credit of its output."""
