"""Reinforcement learning on Gymnasium environments. Gymnasium is imported when the first one is made."""
