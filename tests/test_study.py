"""The arithmetic that turns the study's measurements into its findings."""

import math

import gymnasium as gym
import pytest

from experiments.study import findings, growth, locomotion, measured, network, quality


def ladder(*medians):
    return [{"steps": 10 * 4**n, "accuracy": [0, median, 1]} for n, median in enumerate(medians)]


@pytest.mark.parametrize(("level", "steps"), [(0.1, 10), (0.4, 20), (0.6, 40), (0.7, 80), (0.9, None)])
def test_steps_are_interpolated_between_budgets_and_never_past_them(level, steps):
    assert quality.steps_to(level, ladder(0.2, 0.6, 0.8)) == pytest.approx(steps)


@pytest.mark.parametrize(("ours", "rate"), [(0.5, math.inf), (6, 200), (51, 20), (102, None)])
def test_a_crossover_is_where_the_times_meet(monkeypatch, ours, rate):
    def seconds_to(level, model, name, workers, rate):
        return ours if name == "ours" else 1 + 1000 / (rate or math.inf)

    monkeypatch.setattr(measured, "seconds_to", seconds_to)
    assert measured.crossover(0.5, "mlp", "ours", "theirs") == pytest.approx(rate)


def test_the_modelled_network_sends_what_the_kernel_counted_and_nothing_within_a_host():
    link, gradient = network.Link(1e8, 0), 4 * measured.record(growth.MODEL, "DDP")["parameters"]
    each_way = measured.wire_bytes(growth.MODEL, "DDP") / 2
    assert link.allreduce(16, gradient) == pytest.approx(8 * each_way / 1e8, rel=0.06)  # TCP's headers are the rest.
    assert link.allreduce(8, gradient) == 0
    assert network.Link(1e8, 0.5).allreduce(1024, 0) == network.Link(1e8, 0.5).allgather(1024, 0) == 3.5


def test_the_published_tables_follow_from_the_stored_measurements():
    assert (findings.HERE / "tables.md").read_text() == "\n".join(findings.tables())


def test_episodes_of_unequal_length_make_workers_wait():
    assert [locomotion.slowest_share([1, 1, 5, 1], workers) for workers in (1, 2, 4)] == [8, 6, 5]
    clocks = []
    short, long = (locomotion.Clocked(gym.make("Pendulum-v1"), clocks) for _ in range(2))
    short.reset(seed=0)
    long.reset(seed=0)
    long.step([0])
    assert clocks[0] == 0 < clocks[1]


def locomotion_results(size, updates, timings, **more):
    runs = [{"seed": n, "reached": count is not None, "updates": count or 1, **more} for n, count in enumerate(updates)]
    return [{"size": size, **result} for result in runs + timings]


def test_a_generation_takes_as_long_as_its_slowest_worker_and_a_missed_target_counts_as_endless():
    size, link = "ES, 256 members", network.Link(math.inf, 0.5)
    timings = [{"workers": n, "playing": 32 / n, "updating": 1, "gathered_bytes": 0} for n in (1, 32)]
    results = locomotion_results(size, [None, 10, 5], timings, waiting={"1": 1, "32": 3})
    assert network.locomotion_seconds(results, size, link) == {1: 10 * (32 + 1), 32: 10 * (3 + 3 * 2 * 0.5 + 1)}
    assert network.best_locomotion(results, "ES", 8, link) == (330, "1", size)
    assert network.best_locomotion(results, "ES", 1024, link) == (70, "32", size)
    assert (
        network.best_locomotion(locomotion_results(size, [None, None, 5], timings), "ES", 8, link).seconds == math.inf
    )


@pytest.mark.parametrize(("latency", "seconds"), [(0.001, 4 + 0.001 + 1 + 100 * 0.001), (1, 4 + 1 + 1 + 2)])
def test_ppo_averages_each_gradient_or_gathers_the_rollout_whichever_is_quicker(latency, seconds):
    size, sent = "PPO, 2,048 time steps", {"gradients": 100, "gradient_bytes": 0, "rollout_bytes": 0}
    results = locomotion_results(
        size, [1], [{"workers": n, "playing": 64 / n, "updating": 16 / n, **sent} for n in (8, 16)]
    )
    assert network.locomotion_seconds(results, size, network.Link(1e8, latency)) == {8: 10, 16: pytest.approx(seconds)}
