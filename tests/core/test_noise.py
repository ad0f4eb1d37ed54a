import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import es
from es.core import mirrored, sums
from es.core.noise import signs
from es.core.noise.philox import Key, Stream
from es.core.noise.signs import SignTable, layout_of
from es.core.space.parameters import Space
from es.strategies.shaping import to_integers
from tests.support import Function

MASK = 2**64 - 1


def philox(counter, key):
    """Philox4x64-10 from the paper's description, so that a change in NumPy cannot pass unnoticed."""
    c, k = list(counter), list(key)
    for _ in range(10):
        first, second = 0xD2E7470EE14C6C93 * c[0], 0xCA5A826395121157 * c[2]
        c = [(second >> 64) ^ c[1] ^ k[0], second & MASK, (first >> 64) ^ c[3] ^ k[1], first & MASK]
        k = [(k[0] + 0x9E3779B97F4A7C15) & MASK, (k[1] + 0xBB67AE8584CAA73B) & MASK]
    return c


def word(seed, stream, generation, parameter, j):
    return philox((1 + j // 4, 0, parameter, generation), (seed, stream))[j % 4]


@given(st.integers(0, MASK), st.sampled_from(Stream), st.integers(0, 2**40), st.integers(0, 999), st.integers(0, 2**50))
def test_words_follow_the_documented_layout(seed, stream, generation, parameter, start):
    expected = [word(seed, int(stream), generation, parameter, j) for j in range(start, start + 6)]
    assert Key(seed, stream, generation, parameter).words(start, 6).tolist() == expected


def test_members_follow_the_documented_layout():
    model = nn.Linear(70, 3)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    member = es.OpenES(model, sigma=0.5, seed=9).ask().state_dict(5)  # pair 2, mirrored

    def signs(parameter, words):
        bits = sum(word(9, 0, 0, parameter, 2 * words + j) << 64 * j for j in range(words))
        return torch.tensor([1.0 if bits >> k & 1 else -1.0 for k in range(64 * words)])

    matrix = signs(0, words=2)  # one byte for a, and nine for b
    assert torch.equal(member["weight"], -0.5 * torch.outer(matrix[:3], matrix[8:78]))
    assert torch.equal(member["bias"], -0.5 * signs(1, words=1)[:3])


def zero_model(shape):
    model = Function(None, w=shape)
    nn.init.zeros_(model.w)
    return model


SHAPES = st.lists(st.integers(1, 11), max_size=3).map(tuple)
NOISES = st.sampled_from([{"noise": "dense"}, {}, {"rank": 4}])


@given(SHAPES, NOISES, st.integers(0, 11), st.integers(1, 12))
def test_a_member_does_not_depend_on_the_span_and_mirrors_its_pair(shape, noise, start, count):
    population = es.OpenES(zero_model(shape), population=24, **noise).ask()
    everyone = population.members(0, range(24))
    assert torch.equal(population.members(0, range(start, start + count)), everyone[start : start + count])
    assert torch.equal(everyone[0::2], -everyone[1::2])


@pytest.mark.parametrize("noise", [{"noise": "dense"}, {}, {"rank": 3}])
def test_noise_is_white_with_deviation_sigma(noise):
    members = es.OpenES(zero_model((3, 5)), population=40_000, sigma=2.0, **noise).ask().members(0, range(40_000))
    directions = members[0::2].flatten(1) / 2
    assert directions.mean(0).abs().max() < 0.03
    assert (directions.T @ directions / len(directions) - torch.eye(15)).abs().max() < 0.04


@given(SHAPES, NOISES, st.lists(st.floats(-1e6, 1e6), min_size=12, max_size=12))
def test_the_weighted_sum_is_exact(shape, noise, values):
    rank = noise.get("rank", 1)
    root = int(rank**0.5) if len(shape) > 1 else 1
    population = es.OpenES(zero_model(shape), population=24, sigma=root, **noise).ask()  # so members are integers
    weights, _ = to_integers(np.array(values), 2**24 // rank)
    assert np.abs(weights).sum() * rank < 2**24
    expected = np.tensordot(weights.astype(np.int64), population.members(0, range(24))[0::2].long().numpy(), 1)
    assert np.array_equal(population.combine(0, weights, root).numpy(), expected)


@pytest.mark.parametrize("way", [sums.by_product, sums.by_tables, sums.in_bytes])
def test_the_sum_is_exact_across_blocks_under_autocast_and_lowered_matmul_precision(way, monkeypatch):
    monkeypatch.setattr(sums, "of_integers", way)
    population = es.OpenES(zero_model((600, 700)), population=4000, sigma=1.0).ask()
    weights, _ = to_integers(np.random.default_rng(0).normal(size=2000), 2**24)
    left, right = (factor[0::2, 0].double() for factor in population.factors(0, range(4000)))
    expected = ((left * torch.from_numpy(weights)[:, None]).T @ right).float()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(population.combine(0, weights, 1.0), expected)
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(population.combine(0, weights, 1.0), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("seed", "generation"), [(0, 0), (2**64 - 1, 2**40), (12345, 7)])
def test_the_signs_of_a_table_are_those_drawn_alone(seed, generation):
    model = torch.nn.ParameterList([torch.zeros(1 + size % 7, 30 * (1 + size % 5)) for size in range(1, 300, 2)])
    layout = layout_of(Space(model), 1)
    table = SignTable(layout, seed, generation, 5)
    for index, slot in layout.slots.items():
        alone = signs.draw(Key(seed, Stream.SIGNS, generation, index), range(5), slot.size)
        assert np.array_equal(table.of([index], range(5))[:, 0, : slot.size], alone)


@pytest.mark.parametrize("options", [{}, {"rank": 3}, {"rank": 64}, {"noise": "dense"}, {"baseline": "leave-one-out"}])
@pytest.mark.parametrize("population", [2, 14, 600])
@pytest.mark.parametrize("way", [sums.by_tables, sums.in_bytes])
def test_the_quick_sums_give_the_bits_of_a_product(way, options, population, monkeypatch):
    def trained(way):
        def add_up(terms, *rest):
            return (sums.by_product if way is sums.by_tables and not terms.columns else way)(terms, *rest)

        monkeypatch.setattr(sums, "of_integers", add_up)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 1, 0), nn.Linear(1, 21), nn.Linear(21, 21), nn.Linear(21, 21), nn.PReLU())
        strategy = es.OpenES(model, population=population, optimizer="sgd", **options)
        for losses in (np.random.default_rng(0).normal(size=population), np.zeros(population)):
            strategy.tell(strategy.ask(), losses)
        return strategy.mean.view(torch.int32)

    monkeypatch.setattr(sums, "_TABLE_COLUMNS", 8)
    monkeypatch.setattr(sums, "_TABLE_ELEMENTS", 5000)
    monkeypatch.setattr(sums, "_BYTE_BLOCK_SIGNS", 5000)
    assert torch.equal(trained(way), trained(sums.by_product))


@given(st.lists(st.integers(-(2**24), 2**24), min_size=1, max_size=9))
def test_digits_spell_their_weights_and_can_be_negated(weights):
    digits = sums.digits_of(np.array(weights, np.int32)).long()
    assert (255 ** torch.arange(len(digits)) @ digits).tolist() == weights
    assert digits.min() >= -127


@pytest.mark.parametrize("scales", [None, [1.0, 2.0, 0.5, 1.0, 4.0, 4.0]])
@pytest.mark.parametrize("rank", [None, 1, 3])
def test_a_members_like_tensors_have_the_bits_of_each_alone(rank, scales):
    space = Space(nn.Sequential(*(nn.Conv1d(3, 5, 2) for _ in range(3))))
    population = mirrored.MirroredPopulation(space, 4, 5, 7, 0.1, rank, scales=scales)
    for member, group in itertools.product(range(4), [*space.groups, [4]]):
        for index, values in zip(group, population.alike(group, member), strict=True):
            assert torch.equal(values, population.members(index, range(member, member + 1))[0])


@pytest.mark.parametrize("scales", [None, [1.0, 2.0, 0.5, 1.0, 4.0, 4.0]])
@pytest.mark.parametrize("rank", [None, 1, 3])
def test_noise_that_is_unpacked_by_groups_is_that_of_a_traced_chunk(rank, scales):
    space = Space(nn.Sequential(*(nn.Linear(11, 11) for _ in range(3))))
    population = mirrored.MirroredPopulation(space, 12, 5, 7, 0.1, rank, scales=scales)
    for span in (range(4), range(3, 8), range(4)):
        traced = population.on_buffers(population.buffers(span))
        for index in (4, 0, 0, 1, 5, 3, 2, 4):
            assert torch.equal(population.members(index, span), traced.members(index, span))


@pytest.mark.parametrize("baseline", ["pairs", "leave-one-out"])
@pytest.mark.parametrize("held_bytes", [2**28, 1])
def test_a_worker_draws_only_its_own_members_noise(baseline, held_bytes, monkeypatch):
    strategy = es.OpenES(nn.Linear(200, 100).bfloat16(), population=2**15, baseline=baseline)
    share, chunk, whole = range(1001, 1017), range(1003, 1009), strategy.ask()
    expected = [whole.members(index, chunk) for index in (0, 1)]
    drawn, words = [], Key.words_of_each

    def counted(key, parameters, start, count):
        drawn.append(len(parameters) * count)
        return words(key, parameters, start, count)

    monkeypatch.setattr(Key, "words_of_each", counted)
    monkeypatch.setattr("es.core.noise.signs._HELD_BYTES", held_bytes)
    population = strategy.ask()
    population.focus(share)
    for members in (population, population.on_buffers(population.buffers(chunk))):
        assert all(torch.equal(members.members(index, chunk), expected[index]) for index in (0, 1))
    assert 0 < sum(drawn) < 200
