"""A member's loss is that of a fresh copy of the module with its weights, whatever the module or the loss does."""

import collections
import copy
import dataclasses
import itertools
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import es
from es.evaluation.module_state import ModuleState
from es.evaluation.plain import holding
from es.evaluation.vmap import rules
from tests.support import Function, against_members, classification, cross_entropy, mlp, probe, same

SLOW = "one member at a time"


def caught(risky):
    def loss(model, x):
        try:
            return risky(model, x)
        except Exception:
            return 1000.0

    return loss


@pytest.mark.parametrize(
    "risky",
    [
        lambda model, x: model(x).mean().item(),
        lambda model, x: np.asarray(model(x)).mean(),
        lambda model, x: model(x).sum() if model(x).sum() > 0 else -model(x).sum(),
        lambda model, x: model[0].weight.clamp_(-0.1, 0.1).sum() + model(x).sum(),
    ],
)
def test_a_loss_that_catches_errors(risky):
    assert SLOW in against_members(mlp(), torch.randn(4, 6), caught(risky))


def test_an_error_that_has_nothing_to_do_with_members_may_be_caught():
    def loss(model, x):
        return probe(model, x) + caught(lambda _, x: x.view(5))(model, x)

    assert not against_members(mlp(), torch.randn(4, 6), loss)


def test_an_error_that_is_first_caught_in_a_later_generation():
    strategy = es.OpenES(mlp(), population=8)
    trainer = es.Trainer(strategy, caught(lambda model, b: model(b[0]).mean().item() if b[1] else model(b[0]).mean()))
    x = torch.randn(4, 6)
    expected = trainer.evaluate(strategy.ask(), (x, False))
    torch.testing.assert_close(trainer.evaluate(strategy.ask(), (x, True)), expected)


@dataclasses.dataclass(slots=True)
class Slotted:
    total: object = 0.0


def add_to(holder, key, y):
    holder[key] = holder[key] + y
    return holder[key]


def add_to_slot(holder, y):
    holder.total = holder.total + y
    return holder.total


def add_to_array(array, y):
    array += y.mean().item()
    return y * array[0]


STATES = {
    "tensor": (lambda: torch.zeros(4, 3), lambda state, y: state.add_(y)),
    "large tensor": (lambda: torch.zeros(2**20 + 1), lambda state, y: state.add_(y.mean())[:3] + y),
    "frozen": (lambda: nn.Parameter(torch.zeros(4, 3), False), lambda state, y: state.add_(y)),
    "large frozen": (lambda: nn.Parameter(torch.zeros(2**15), False), lambda state, y: state.data.add_(1)[:3] + y),
    "cache": (dict, lambda state, y: state.setdefault("y", y.tanh())),
    "list": (list, lambda state, y: state.append(y) or sum(state)),
    "deque": (lambda: collections.deque([1.0], 3), lambda state, y: state.append(y) or sum(state)),
    "set": (set, lambda state, y: state.add(len(state)) or y * len(state)),
    "nested": (lambda: ({"a": [0.0]},), lambda state, y: add_to(state[0]["a"], 0, y)),
    "object": (lambda: types.SimpleNamespace(total=0.0), add_to_slot),
    "slots": (Slotted, add_to_slot),
    "array": (lambda: np.ones(2), add_to_array),
    "generator": (lambda: np.random.default_rng(0), lambda state, y: y * state.random()),
}


@pytest.mark.parametrize("name", STATES)
def test_any_state_that_a_module_holds(name):
    make, use = STATES[name]
    model = Function(lambda self, x: use(self.state, x @ self.weight), weight=(6, 3))
    model.state = make()
    against_members(model, torch.randn(4, 6))


@pytest.mark.parametrize("change", ["used", "replaced", "added"])
@pytest.mark.parametrize("name", STATES)
def test_state_that_changes_between_generations(name, change):
    make, use = STATES[name]
    model = Function(lambda self, x: use(self.state, x @ self.weight), weight=(6, 3))
    model.state, x = make(), torch.randn(4, 6)
    strategy = es.OpenES(model, population=4)
    trainer = es.Trainer(strategy, probe)
    for _ in range(2):
        trainer.step(x)
    if change == "used":
        with torch.no_grad():
            model(x)
    elif change == "replaced":
        model.state = make()
    else:
        model.other = make()
        model.function = lambda self, x: use(self.other, x @ self.weight)
    population, expected = strategy.ask(), []
    for member in population:
        alone = copy.deepcopy(model)
        alone.load_state_dict(member, strict=False)
        with torch.no_grad():
            expected.append(probe(alone, x).detach())
    torch.testing.assert_close(trainer.evaluate(population, x), torch.stack(expected).float(), rtol=1e-4, atol=1e-4)


def test_a_modules_generator_moves_on_once_a_generation():
    model = Function(lambda self, x: self.weight * self.random.random(), weight=(1,))
    model.random, twin = np.random.default_rng(0), np.random.default_rng(0)
    trainer = es.Trainer(es.OpenES(model, population=8), probe)
    for _ in range(3):
        trainer.step()
    assert model.random.random() == twin.random(4)[-1]


def test_a_module_that_has_not_changed_is_not_walked_again(monkeypatch):
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    trainer = es.Trainer(es.OpenES(model, population=4), cross_entropy)
    trainer.step(classification())
    monkeypatch.setattr(ModuleState, "_visit", None)
    for step in range(3):
        trainer.step(classification(step))
    assert model[1].num_batches_tracked == 4


def test_an_object_with_a_handle_is_not_wound_back():
    model = Function(lambda self, x: self.log.lines.append(1) or self.weight, weight=(1,))
    model.log = types.SimpleNamespace(lines=[], lock=threading.Lock())
    es.Trainer(es.OpenES(model, population=8), probe).step()
    assert model.log.lines


@pytest.mark.parametrize("hold", [lambda table: table, lambda table: nn.Parameter(table, False), lambda table: [table]])
def test_no_step_rests_on_a_large_tensor_that_is_first_written_later(hold):
    model = Function(
        lambda self, late: self.weight * (self.table[0].add_(1) if late else self.table[0]).sum(), weight=(1,)
    )
    model.table = hold(torch.ones(1, 2**20 + 1))
    trainer = es.Trainer(es.OpenES(model, population=4), probe)
    trainer.step(False)
    before = model.weight.clone()
    with pytest.raises(es.TrainingError, match="register the tensor as a buffer"):
        trainer.step(True)
    assert torch.equal(model.weight, before)


def scripted_head(model):
    return torch.jit.script(model[2])


def older_view(model):
    weight, bias = model[2].weight.detach(), model[2].bias.detach()
    return lambda x: F.linear(x.double().float(), weight.double().float(), bias)


def in_a_thread(model):
    def head(x):
        with ThreadPoolExecutor(1) as pool:
            return x[:, :3] + pool.submit(lambda: model[2].weight.detach().sum()).result()

    return head


def writing(model):
    return lambda x: model[2].weight.clamp_(-0.1, 0.1).sum() + model[2](x)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("make", "beside_the_first"),
    [*itertools.product([scripted_head, older_view, writing], [False, True]), (in_a_thread, False)],
)
def test_a_branch_that_only_later_batches_take(make, beside_the_first, compile, traced_only):
    model, x = mlp(), torch.randn(4, 6)
    second_head = make(model)

    def loss(model, is_late):
        if not is_late:
            return model(x).square()
        return (second_head(model[1](model[0](x))) + (model(x) if beside_the_first else 0)).square()

    strategy = es.OpenES(model, population=8, sigma=0.1)
    trainer = es.Trainer(strategy, loss, compile=compile)
    plain = es.Trainer(strategy, lambda model, is_late: loss(model, is_late).mean().item())
    for _ in range(3):
        trainer.step(False)
    assert trainer.chunk_size > 1
    before = copy.deepcopy(model)
    torch.testing.assert_close(trainer.evaluate(strategy.ask(), True), plain.evaluate(strategy.ask(), True))
    assert same(model, before)


def test_a_faulty_rule_that_only_later_batches_use(monkeypatch, caplog):
    monkeypatch.setitem(rules.RULES, torch.mv, lambda chunk, matrix, vector: matrix.detach() @ vector)
    model = Function(lambda self, x: torch.mv(self.weight, x) if x.ndim == 1 else x @ self.weight, weight=(6, 6))
    strategy = es.OpenES(model, population=8)
    trainer = es.Trainer(strategy, probe)
    trainer.step(torch.randn(4, 6))
    assert len(trainer.evaluate(strategy.ask(), torch.randn(6)).unique()) == 8
    assert "but on its own" in caplog.text


class Tied(nn.Module):
    def __init__(self, view, dtype=torch.float64):
        super().__init__()
        self.view = view
        self.first = nn.Parameter(torch.randn(4, 6, dtype=dtype, generator=torch.Generator().manual_seed(0)))
        self.second = nn.Parameter(view(self.first.detach()))

    def forward(self, x):
        return F.linear(F.linear(x, self.first).tanh()[:, : self.second.shape[-1]], self.second)


VIEWS = {"transpose": torch.t, "corner": lambda w: w[1:3, 2:5], "reshaped": lambda w: w.view(12, 2)}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", [es.OpenES, es.SepCMAES, es.CompactGA])
def test_all_that_shares_memory_gets_one_perturbation(view, kind, caplog):
    model, x = Tied(VIEWS[view]), torch.randn(5, 6).double()
    strategy = kind(model, population=8)
    population = strategy.ask()
    losses = es.Trainer(strategy, probe, chunk_size=3).evaluate(population, x)
    for loss, member in zip(losses, population, strict=True):
        fresh = Tied(VIEWS[view])
        fresh.first.data.copy_(member["first"])
        assert torch.equal(fresh.second, member["second"])
        assert loss.item() == pytest.approx(probe(fresh, x).item())
    assert SLOW not in caplog.text
    assert "copied" not in caplog.text or view != "transpose"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimizer", ["adam", torch.optim.AdamW])
def test_shared_memory_takes_one_step(dtype, optimizer):
    tied = Tied(torch.t, dtype)
    alone = nn.ParameterList([tied.first.detach().clone()])
    for model in (tied, alone):
        strategy = es.OpenES(model, population=4, lr=0.1, weight_decay=0.5, optimizer=optimizer)
        strategy.tell(strategy.ask(), [1, 2, 4, 3])
    assert torch.equal(tied.first, alone[0])


def test_parameters_side_by_side_are_no_tie_and_a_partial_overlap_is_refused():
    memory = torch.randn(4, 6)
    assert not es.OpenES(nn.ParameterList([memory[:, :2], memory[:, 2:]])).space.ties
    with pytest.raises(es.InputError, match="0 and 1 share some memory"):
        es.OpenES(nn.ParameterList([memory[:3], memory[1:]]))


def test_parameters_in_a_namedtuple():
    pair = collections.namedtuple("Pair", "a b")
    model = Function(lambda self, x: x @ torch.cat(pair(self.a, self.b)), a=(2,), b=(4,))
    assert not against_members(model, torch.randn(4, 6))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padded", [[3, 4], [0], []])
@pytest.mark.parametrize("norm", [None, nn.LayerNorm(8)])
def test_an_encoder_in_eval_mode_with_padding(padded, norm):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, norm).eval()
    mask = torch.zeros(3, 5, dtype=torch.bool)
    mask[1, padded] = True

    def loss(model, x):
        return model(x, src_key_padding_mask=mask).sin().mean()

    assert SLOW not in against_members(model, torch.randn(3, 5, 8), loss)


@pytest.mark.parametrize("again", [lambda model, x: model.eval()(x).sum(), lambda model, x: model[1].running_var.sum()])
def test_running_statistics_that_are_read_after_they_moved(again):
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    told = against_members(model, torch.randn(4, 6), lambda model, x: probe(model.train(), x) + again(model, x))
    assert "running statistics" in told


def break_linear(monkeypatch, when):
    """A rule that leaves out the bias."""

    def faulty(chunk, input, weight, bias=None):
        return rules.products.linear(chunk, input, weight, None if when() else bias)

    monkeypatch.setitem(rules.RULES, F.linear, faulty)


@pytest.mark.parametrize("when", [lambda: True, lambda: es.member_numbers().start > 0])
def test_the_safety_net_finds_a_faulty_rule_even_in_a_later_chunk(monkeypatch, when):
    break_linear(monkeypatch, when)
    assert "but on its own" in against_members(mlp(), torch.randn(4, 6))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_safety_net_sees_one_bias_that_is_not_perturbed(monkeypatch, caplog, precision):
    def faulty(chunk, input, weight, bias):
        return rules.products.linear(chunk, input, weight, bias.detach() if len(bias) == 3 else bias)

    monkeypatch.setitem(rules.RULES, F.linear, faulty)
    assert es.Trainer(es.OpenES(mlp()), cross_entropy, precision=precision).prepare(classification()) == 1
    assert "but on its own" in caplog.text


def test_the_safety_net_looks_again_in_another_mode(monkeypatch):
    model = mlp()
    break_linear(monkeypatch, lambda: not model.training)
    trainer = es.Trainer(es.OpenES(model), cross_entropy)
    assert trainer.prepare(classification()) > 1
    model.eval()
    assert trainer.prepare(classification()) == 1


def chaotic(model, batch):
    x = model(batch[0]).sigmoid()
    for _ in range(100):
        x = 4 * x * (1 - x)
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "loss",
    [
        chaotic,
        lambda model, batch: model(batch[0]).argmax(1) != batch[1],
        lambda model, batch: F.dropout(model(batch[0]).T),
        lambda model, batch: model(batch[0]) + torch.randn(3, generator=OWN),
    ],
)
def test_the_safety_net_lets_honest_differences_pass(loss, dtype):
    x, y = classification()
    for seed in range(10):
        OWN.manual_seed(seed)
        assert es.Trainer(es.OpenES(mlp().to(dtype), seed=seed), loss).prepare((x.to(dtype), y)) > 1


OWN = torch.Generator()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sigma", [1e-3, 1.0])
def test_a_member_is_held_and_taken_out_to_the_bit(dtype, sigma, monkeypatch):
    monkeypatch.setattr("es.evaluation.plain._BLOCK_ELEMENTS", 500)
    model = nn.Sequential(nn.Linear(40, 30), nn.Conv2d(3, 40, 3).to(memory_format=torch.channels_last)).to(dtype)
    model[0].weight.data[0, 0] = -0.0
    before = copy.deepcopy(model)
    population = es.OpenES(model, sigma=sigma, rank=2).ask()
    member = population.state_dict(5)
    with holding(population, 5):
        assert same(model, member)
    assert same(model, before)
    assert model[0].weight[0, 0].signbit()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [es.OpenES, es.PGPE])
def test_noise_under_the_resolution_of_half_precision_still_finds_the_way(dtype, kind):
    model, x = nn.LayerNorm(32, bias=False, dtype=dtype), torch.randn(16, 32).to(dtype)
    target = 2 * F.layer_norm(x, (32,)).float()
    sigma = torch.finfo(dtype).eps / 8
    strategy = kind(model, population=64, sigma=sigma, lr=3e-3 if kind is es.OpenES else 1e-2)
    trainer = es.Trainer(strategy, lambda model, x: (model(x).float() - target).square())
    for _ in range(60):
        trainer.step(x)
    assert model.weight.min() > 1
    assert model.weight.mean() > 1.05


def test_half_precision_members_are_right_on_average_and_an_embedding_has_them():
    model = nn.Embedding(3, 8, dtype=torch.bfloat16)
    exact = es.OpenES(copy.deepcopy(model).float(), population=4096, sigma=1e-3).ask().members(0, range(4096))
    strategy = es.OpenES(model, population=4096, sigma=1e-3)
    members = strategy.ask().members(0, range(4096)).float()
    noise = exact - model.weight.float()
    assert ((members - model.weight.float()) * noise).mean().item() == pytest.approx(1e-6, rel=0.05)
    losses = es.Trainer(strategy, lambda model, _: model(torch.arange(3)).float().sum()).evaluate(strategy.ask())
    torch.testing.assert_close(losses, members.sum((1, 2)))


@pytest.mark.parametrize(
    "make",
    [es.OpenES, lambda model: es.OpenES(model, noise="dense"), es.CMAES, es.ARS, es.CompactGA, es.ActivityES],
)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_the_padding_row_stays(make, kind):
    model, tokens = kind(5, 3, padding_idx=1), torch.tensor([[0, 1], [1, 4], [2, 3], [1, 1]])
    before = model.weight.detach().clone()
    trainer = es.Trainer(make(model), lambda model, tokens: (model(tokens) - 1).square().flatten(1).mean(1))
    for _ in range(3):
        trainer.step(tokens)
    assert not model.weight[1].any()
    assert (model.weight != before).any(1).tolist() == [True, False, True, True, True]


def test_the_padding_row_has_no_noise_unless_an_output_layer_is_tied_to_it():
    model = nn.Sequential(nn.Embedding(5, 3, padding_idx=1), nn.Linear(3, 5))
    assert not es.OpenES(model).ask().state_dict(0)["0.weight"][1].any()
    assert not against_members(model, torch.tensor([0, 1, 4]))
    model[1].weight = model[0].weight
    assert es.OpenES(model).ask().state_dict(0)["0.weight"][1].all()


def test_a_failed_allocation_is_named_and_the_batched_path_stays():
    for failing in range(8):
        calls = iter(range(100))

        def loss(model, batch, calls=calls, failing=failing):
            if next(calls) == failing:
                torch.empty(2**60, dtype=torch.uint8)
            return cross_entropy(model, batch)

        model = mlp()
        before = copy.deepcopy(model)
        trainer = es.Trainer(es.OpenES(model), loss)
        with pytest.raises(es.TrainingError, match=r"out of memory .* lower the"):
            trainer.step(classification())
        assert same(model, before)
        trainer.step(classification())
        assert trainer.chunk_size > 1


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_on_mixed_types_is_batched_under_autocast(dropout, caplog):
    def attend(self, x):
        value = x @ self.weight
        return F.scaled_dot_product_attention(value.float(), value.float(), value, dropout_p=dropout)

    trainer = es.Trainer(es.OpenES(Function(attend, weight=(6, 4)), sigma=0.1), probe, precision="bfloat16")
    assert trainer.step(torch.randn(2, 2, 3, 6)).nonfinite == 0
    assert not caplog.text


@pytest.mark.parametrize("loss", [F.cross_entropy, F.mse_loss, F.binary_cross_entropy_with_logits])
def test_losses_are_float32_under_autocast(loss):
    strategy = es.OpenES(mlp(), population=16)
    x, y = classification()
    target = y if loss is F.cross_entropy else F.one_hot(y).bfloat16()
    trainer = es.Trainer(strategy, lambda model, x: loss(model(x), target), precision="bfloat16")
    losses = trainer.evaluate(strategy.ask(), x)
    assert (losses != losses.bfloat16()).all()


def regression(offset):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(16, 4)
    model.bias.data += offset
    return es.OpenES(model, population=32), (x, offset + x[:, :1])


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square()


@pytest.mark.parametrize(("offset", "is_widened"), [(0, False), (300, True)])
def test_bfloat16_gives_way_where_it_drowns_the_differences_and_a_resume_keeps_that(offset, is_widened, tmp_path):
    strategy, batch = regression(offset)
    trainer = es.Trainer(strategy, squared_error, precision="bfloat16")
    trainer.step(batch)
    trainer.save(tmp_path)
    resumed = es.Trainer(regression(offset)[0], squared_error, precision="bfloat16")
    resumed.load(tmp_path)
    true = es.Trainer(strategy, squared_error).evaluate(strategy.ask(), batch)
    for one in (trainer, resumed):
        losses = one.evaluate(one.strategy.ask(), batch)
        assert torch.equal(losses, true) == is_widened
        assert F.cosine_similarity(losses[::2] - losses[1::2], true[::2] - true[1::2], 0) > 0.9


def test_bfloat16_gives_way_when_outputs_have_grown(caplog):
    strategy, (x, y) = regression(0)
    trainer = es.Trainer(strategy, squared_error, precision="bfloat16")
    trainer.step((x, y))
    strategy.space.module.bias.data += 300
    for _ in range(16):
        trainer.step((x, y + 300))
    assert "float32 from step 17" in caplog.text


def game(first, second, x):
    return (first(x) - second(x)).square()


@pytest.mark.parametrize("path", ["batched", "plain", "compiled"])
def test_members_play_the_unperturbed_model(path, traced_only, caplog):
    model, x = mlp(), torch.randn(4, 6)
    opponent = es.unperturbed(model)

    def loss(member, x):
        value = game(member, opponent, x).mean()
        return value.item() if path == "plain" else value

    strategy = es.OpenES(model, population=8, sigma=0.1, lr=0.1)
    trainer = es.Trainer(strategy, loss, compile=path == "compiled")
    for _ in range(3):
        population = strategy.ask()
        members = [partial(torch.func.functional_call, mlp(), weights) for weights in population]
        expected = torch.stack([game(member, model, x).mean() for member in members])
        losses = trainer.evaluate(population, x)
        torch.testing.assert_close(losses, expected)
        strategy.tell(population, losses)
    assert "holds the searched module" not in caplog.text
    assert (SLOW in caplog.text) == (path == "plain")


def test_the_unperturbed_model_follows_every_buffer_and_a_change_of_type():
    model = nn.Linear(6, 1)
    model.register_buffer("scale", torch.ones(1).expand(2), persistent=False)
    opponent = es.unperturbed(model)
    model.double()
    strategy, x = es.OpenES(model, population=4, sigma=1e-12), torch.randn(4, 6).double()
    trainer = es.Trainer(strategy, lambda member, x: (member(x) * member.scale - opponent(x) * opponent.scale).abs())
    for scale in (2.0, 3.0):
        model.scale.fill_(scale)
        assert trainer.step(x).loss < 1e-9


def test_a_loss_that_holds_the_searched_module_is_told_the_way_out(caplog):
    model = mlp()
    for loss in (lambda member, x: game(member, model, x), partial(game, second=model)):
        caplog.clear()
        es.Trainer(es.OpenES(model), loss)
        assert "es.unperturbed(model)" in caplog.text
    with pytest.raises(es.InputError, match="before training"):
        es.Trainer(es.OpenES(model), lambda member, x: es.unperturbed(member)(x)).step(torch.ones(6))


@pytest.mark.parametrize("where", ["update", "check", "plain"])
def test_ctrl_c_leaves_all_weights_stepped_or_none(where, monkeypatch):
    def train(model):
        loss = cross_entropy if where != "plain" else lambda *given: cross_entropy(*given).item()
        return es.Trainer(es.OpenES(model, population=8), loss)

    model = mlp()
    expected = copy.deepcopy(model)
    if where == "update":
        train(expected).step(classification())
    trainer = train(model)
    home, name = (torch, "_foreach_sub_") if where == "update" else (torch.Tensor, "copy_")
    write, writes = getattr(home, name), itertools.count()

    def interrupted(target, *rest):
        result = write(target, *rest)
        is_weight = where == "update" or target.data_ptr() == model[0].weight.data_ptr()
        if is_weight and next(writes) == (where not in ("update", "plain")):  # as the first member is taken out again
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(home, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.step(classification())
    assert same(model, expected)
    assert trainer.strategy.generation == (where == "update")


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_the_call_under_way_unless_it_comes_twice(presses):
    started, ended = [], []

    def loss(model, batch):
        if trainer.strategy.generation == 1:
            started.append(True)
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
            ended.append(True)
        return cross_entropy(model, batch)

    trainer = es.Trainer(es.OpenES(mlp(), population=8), loss, chunk_size=2)
    trainer.step(classification())
    with pytest.raises(KeyboardInterrupt):
        trainer.step(classification())
    assert (len(started), len(ended)) == (1, 2 - presses)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("mask_shape", [None, (5, 5), (3, 1, 5, 5)])
def test_attention_is_split_where_the_batch_is_over_the_kernels_limit(mask_shape, monkeypatch):
    monkeypatch.setattr(rules.layers, "_MOST_ROWS", 4)
    mask = mask_shape and torch.randn(mask_shape).double()
    model = Function(lambda self, x: F.scaled_dot_product_attention(x @ self.weight, x, x, mask), weight=(6, 6))
    assert not against_members(model, torch.randn(3, 2, 5, 6))
