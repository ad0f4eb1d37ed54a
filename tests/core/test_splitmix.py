"""Gaussian noise and random bits: against their description in plain Python, and as random numbers."""

import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import es
from es.core import population
from es.core.noise import splitmix
from es.core.noise.philox import Key, Stream
from tests.core.test_noise import MASK, word

CPU = torch.device("cpu")
FAR = st.integers(0, 2**40)
MEDIANS = special.ndtri((np.arange(2**16) + 0.5) / 2**16)
TABLE = (MEDIANS / np.sqrt(np.mean(MEDIANS**2))).astype(np.float32)


def splitmix64(origin, j):
    z = (origin + (j + 1) * 0x9E3779B97F4A7C15) & MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def pieces(seed, stream, generation, places, bits):
    origin = word(seed, int(stream), 0, 0, generation)
    return [splitmix64(origin, i * bits // 64) >> i * bits % 64 & (2**bits - 1) for i in places]


def normals(seed, generation, directions, count):
    return splitmix.normals(seed, generation, directions, torch.zeros(count, dtype=torch.float64)).numpy()


def test_the_reference_gives_the_published_words():
    assert [splitmix64(0, j) for j in range(2)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@settings(max_examples=40)
@given(st.integers(0, MASK), FAR, st.just(0) | FAR, st.integers(1, 5), st.integers(1, 70))
def test_numbers_follow_the_documented_layout(seed, generation, start, rows, count):
    directions, places = range(start, start + rows), range(start * count, (start + rows) * count)
    expected = TABLE[pieces(seed, Stream.GAUSSIANS, generation, places, 16)].reshape(rows, count)
    for dtype in (torch.float32, torch.float64):
        found = splitmix.normals(seed, generation, directions, torch.zeros(count, dtype=dtype))
        assert found.dtype == dtype
        np.testing.assert_array_equal(found, expected)
    expected = np.array(pieces(seed, Stream.BITS, generation, places, 32), np.uint32).view(np.int32)
    found = splitmix.integers(Key(seed, Stream.BITS, generation), directions, count, CPU)
    np.testing.assert_array_equal(found, expected.reshape(rows, count))


def test_members_follow_the_documented_layout():
    z = TABLE[pieces(7, Stream.GAUSSIANS, 0, range(6, 9), 16)]
    np.testing.assert_array_equal(es.SNES(np.zeros(3), sigma=1, seed=7).ask()[2], z)
    np.testing.assert_array_equal(es.PGPE(np.zeros(3), sigma=1, seed=7).ask()[5], -z)
    draws = np.array(pieces(7, Stream.BITS, 0, range(80, 120), 32), np.uint32).view(np.int32)
    start = np.linspace(-0.9, 0.9, 40)
    np.testing.assert_array_equal(es.CompactGA(start, limit=1.0, seed=7).ask()[2] > 0, (draws + 0.5) / 2**31 < start)


def test_no_library_can_round_the_table_otherwise():
    exact = MEDIANS / np.sqrt(np.mean(MEDIANS**2))
    for error in (-1e-13, 1e-13):
        np.testing.assert_array_equal((exact * (1 + error)).astype(np.float32), TABLE)
    assert zlib.crc32(splitmix._quantiles(torch.float32, CPU).numpy().astype("<f4")) == 2588810008


@pytest.mark.parametrize("kind", [es.SNES, es.PGPE, es.LMMAES])
def test_noise_does_not_depend_on_how_much_is_made_at_once(kind, monkeypatch):
    def drawn():
        members = kind(torch.zeros(1001), population=70).ask()
        return torch.cat([members.normals(block) for block in members.blocks()[::-1]][::-1])

    whole = drawn()
    monkeypatch.setattr(population, "_BLOCK_ELEMENTS", 7000)
    monkeypatch.setattr(population, "_KEPT_BYTES", {"cpu": 0})
    for numbers in (256, 2**15):  # as with few threads, and with many
        monkeypatch.setattr(splitmix, "_THREAD_NUMBERS", numbers)
        assert torch.equal(drawn(), whole)


def test_a_worker_makes_little_more_noise_than_its_share(monkeypatch):
    made, plain = [], splitmix.normals
    monkeypatch.setattr(splitmix, "normals", lambda *arguments: made.extend(arguments[2]) or plain(*arguments))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    es.SNES(torch.zeros(100_000), population=128).ask().members(0, range(33, 49))
    assert made == list(range(32, 52))


def test_a_caller_may_write_to_its_members(monkeypatch):
    monkeypatch.setattr(population, "_BLOCK_ELEMENTS", 12)
    members = es.SNES(np.zeros(3), population=10).ask()
    before = np.array(list(members))
    for x in (*members, *(members[i] for i in range(10))):
        x[:] = 0
    np.testing.assert_array_equal(list(members), before)
    np.testing.assert_array_equal(members.members(0, range(1, 10)), before[1:])


def test_the_table_has_the_moments_and_tails_that_the_manual_gives():
    table = TABLE.astype(np.float64)
    np.testing.assert_array_equal(table, -table[::-1])
    assert np.mean(table**2) == pytest.approx(1, abs=1e-8)
    assert np.mean(table**4) == pytest.approx(3, abs=1e-3)
    assert table.max() == pytest.approx(4.325, abs=1e-3)
    assert abs(stats.norm.cdf(table) - (np.arange(2**16) + 0.5) / 2**16).max() < 2**-17


def test_draws_are_normal_and_unrelated_across_seeds_generations_members_and_coordinates():
    z = np.array([[normals(seed, generation, range(64), 256) for generation in range(16)] for seed in range(8)])
    counts = np.histogram(z, stats.norm.ppf([0, 1e-4, 1e-3, *np.linspace(0.01, 0.99, 99), 0.999, 0.9999, 1]))[0]
    assert stats.chisquare(counts, z.size * np.array([1e-4, 9e-4, 9e-3, *[0.01] * 98, 9e-3, 9e-4, 1e-4])).pvalue > 1e-3
    for values in (z, (z * z - 1) / np.sqrt(2)):  # Step sizes are learnt from the squares.
        for axis, length in enumerate(z.shape):
            rows = np.moveaxis(values, axis, 0).reshape(length, -1)
            scores = (rows @ rows.T)[np.triu_indices(length, 1)] / np.sqrt(rows.shape[1])
            assert abs(scores).max() < 5
            assert stats.kstest(scores, "norm").pvalue > 1e-3
