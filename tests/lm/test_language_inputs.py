"""Rows and rewards as people have them."""

import asyncio
import json

import pytest
import torch

import es
from es.core.errors import InputError, TrainingError
from es.lm.settings import PromptSettings
from es.lm.task.arithmetic import same_number
from es.lm.task.rows import check_rendered, completed, read_data
from es.lm.task.task import TaskCompletions
from tests.lm.test_language_text import TURNS, make_model, make_tokenizer

ASKED = {"role": "user", "content": "a"}
REPLY = {"role": "assistant", "content": "b"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
WRITES_24 = ["<assistant>", "2", "4", "<eot>"]


@pytest.mark.parametrize(
    ("row", "template", "prompt"),
    [
        ({"question": "a", "answer": "b"}, None, "a"),
        ({"prompt": None, "problem": "a", "solution": "b"}, None, "a"),
        ({"prompt": "a", "answer": None, "solution": "b"}, None, "a"),
        ({"messages": [ASKED, REPLY], "answer": None}, None, [ASKED]),
        ({"prompt": [ASKED], "completion": [REPLY]}, None, [ASKED]),
        ({"messages": [ASKED, REPLY]}, None, [ASKED]),
        ({"prompt": "a", "messages": [ASKED, REPLY, ASKED, REPLY]}, None, [ASKED, REPLY, ASKED]),
        ({"messages": [ASKED, CALL, ASKED, REPLY]}, None, [ASKED, CALL, ASKED]),
        ({"the text": "{x}", "tags": [1, 2], "answer": "b"}, "{the text} {{{tags}}}", "{x} {1, 2}"),
    ],
)
def test_the_prompt_and_the_answer_are_found_and_the_columns_stay(row, template, prompt):
    assert completed(row, needs_answer=True, template=template) == row | {"prompt": prompt, "answer": "b"}


@pytest.mark.parametrize("field", ["txt", "text.upper", "0", ""])
def test_a_template_names_the_column_that_is_missing(field):
    with pytest.raises(InputError, match="which this row lacks; its keys are text"):
        completed({"text": "a"}, needs_answer=False, template=f"{{{field}}}")


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("3 + 4 = <<3+4=7>>7 eggs\n#### 7, for 2 days", "7", "2"),
        ("#### Step 1\nIt is 8", "8", "1"),
        (r"So \boxed{\frac{1}{2}}, in 3 steps", "0.5", "3"),
        (r"\boxed{5}, or rather \boxed{6}", "6", "5"),
        (r"\boxed{10\,000}", "10000", "10"),
        (r"\boxed{1{,}234,\!567.5}", "1234567.5", "1"),
        ("10\N{NARROW NO-BREAK SPACE}000 or 20 000", "20000", "0"),
        (r"\boxed{2^{10}}", "1024", "2"),
        (r"\boxed{1\frac12}", "3/2", "1"),
        (r"\boxed{3\sqrt{2}}", r"\sqrt{18}", "3"),
        (r"It is $\frac{\sqrt{3}}{2}$.", r"\dfrac{\sqrt3}{2}", "2"),
        (r"\boxed{\$18 \text{ a day}}", "18", "1"),
        (r"\boxed{18 dollars}, in 3 days", "18", "3"),
        (r"\boxed{x = 5}, in 3 steps", "5", "3"),
        (r"\boxed{50\%}", "50", "5"),
        (r"Put it in \boxed{}: 12", "12", "0"),
        ("She pays $1,200.00.", "1200", "200"),
        ("It is -$5", "\N{MINUS SIGN}5", "5"),
        ("<answer>18</answer>", "18", "1"),
        ("The answer takes 3 steps, and is 007", "7", "3"),
        (r"After 3 steps, \boxed{12", "12", "3"),
        ("19 + 3", "3", "22"),
        ("1,2,3", "3", "1.2"),
        ("It fell by 5 to -3.5", "-3.5", "3.5"),
        ("pages 10-12", "12", "-12"),
        ("an area of 12 cm^2", "12", "2"),
        ("1e-7", "0.0000001", "0.0000002"),
    ],
)
def test_the_final_number(text, right, wrong):
    assert same_number(text, {"answer": right})
    assert not same_number(text, {"answer": wrong})


@pytest.mark.parametrize("answer", ["Paris", r"\boxed{\text{none}}"])
def test_an_answer_with_no_number_is_refused_by_line(tmp_path, answer):
    rows = [{"prompt": str(n), "answer": answer if n == 3 else str(n)} for n in range(20)]
    with pytest.raises(InputError, match=r"line 4.*finds no number"):
        data_of(tmp_path / "rows.jsonl", rows, reward=("number",))


def written(path, numbers):
    path.write_text("".join(json.dumps({"question": str(n), "answer": f"#### {n}"}) + "\n" for n in numbers))
    return str(path)


def test_no_held_out_prompt_is_trained_on(tmp_path):
    def prompts(**flags):
        splits = read_data(PromptSettings(task=train, reward=("number",), **flags)).splits
        return [{row["prompt"] for row in splits[split]} for split in ("train", "validation", "test")]

    train, test = written(tmp_path / "train.jsonl", [*range(20)] * 2), written(tmp_path / "test.jsonl", range(15, 25))
    for flags, sizes in [({}, [14, 2, 4]), ({"held_out": 3}, [14, 3, 3]), ({"held_out": 3, "test": test}, [12, 3, 10])]:
        found = prompts(**flags)
        assert list(map(len, found)) == sizes
        assert len(set.union(*found)) == sum(sizes)
    with pytest.raises(InputError, match="leaves none to train on"):
        prompts(held_out=10)


def data_of(path, rows, saved_as="utf-8", **flags):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding=saved_as)
    return read_data(PromptSettings(task=str(path), **flags))


def test_a_prompt_keeps_its_split_however_it_is_written_and_wherever_it_stands(tmp_path):
    def places(rows):
        splits = data_of(tmp_path / "rows.jsonl", rows).splits
        return {(row["answer"], split) for split, part in splits.items() for row in part}

    rows = [{"prompt": f"Who is {n}?", "answer": n} for n in range(200)]
    first = places(rows)
    respelt = [row | {"prompt": f"who  is {row['answer']}?\n"} for row in rows]
    as_messages = [row | {"prompt": [ASKED | {"content": row["prompt"]}]} for row in rows]
    assert places([*reversed(rows), *respelt, *as_messages]) == first
    assert len(first - places([{"prompt": "Who else?", "answer": 200}, *rows])) <= 2


@pytest.mark.parametrize(
    ("one", "other"), [("yes", "Yes"), ("a", "a "), ("no", "no."), (1, 1.0), ("\u00e9", "e\u0301")]
)
def test_two_spellings_of_a_label_are_refused_unless_the_choices_name_both(one, other, tmp_path):
    rows = [{"prompt": str(n), "answer": answer} for n, answer in enumerate([one, other, "maybe"] * 4)]
    with pytest.raises(InputError, match=r"line 2: the answer .* looks like another spelling"):
        data_of(tmp_path / "rows.jsonl", rows, objective="choice")
    choices = [str(one), str(other), "maybe"]
    assert (
        data_of(tmp_path / "rows.jsonl", [row | {"choices": choices} for row in rows], objective="choice").labels
        == choices
    )


def test_tools_that_the_model_would_not_see_are_refused():
    row = {"prompt": [ASKED], "tools": [{"name": "f"}]}
    check_rendered(row, "{{ tools }}", options={"tools": row["tools"]})
    with pytest.raises(InputError, match="--chat-option tools=JSON"):
        check_rendered(row, "{{ tools }}", options={})


def test_a_file_is_read_in_the_encoding_that_is_given(tmp_path):
    rows = [{"prompt": str(n), "answer": "\u0434\u0430"} for n in range(10)]
    data = data_of(tmp_path / "rows.jsonl", rows, saved_as="cp1251", encoding="cp1251")
    assert list(data.files[0].rows.values()) == rows


@pytest.mark.parametrize(("stops", "text"), [((), "24\n:a"), ((r"\n:",), "24"), (("a", "4"), "2")])
def test_writing_ends_before_the_first_stop(stops, text):
    model = make_model(["<assistant>", "2", "4", "\n", ":", "a", "<eot>"])
    stop = PromptSettings(task="rows.jsonl", stop=stops).stops
    assert es.Completions(make_tokenizer(TURNS), stop=stop).generate(model, [{"prompt": "a"}]) == [text]


def test_a_keyword_reaches_the_chat_template_and_one_that_it_never_reads_is_refused():
    def generated(option):
        options = PromptSettings(task="rows.jsonl", chat_option=(option,)).chat_options
        template = TURNS.replace("<assistant>", "<assistant>{% if think %}<think>{% endif %}")
        model = make_model([*WRITES_24, "<think>", "b", "</s>"])
        return es.Completions(make_tokenizer(template), chat_options=options).generate(model, [{"prompt": "a"}])

    assert generated("think=false") + generated("think=true") == ["24", "b"]
    with pytest.raises(InputError, match="thinks"):
        generated("thinks=true")


def test_rewards_of_both_forms_add_up_and_are_reported_apart():
    def length(text, row):
        return len(text)

    def right(prompts, completions, answer, **kwargs):
        assert (prompts, completions) == (["a", [ASKED]], ["24", [{"role": "assistant", "content": "24"}]])
        return [None if given is None else float(given == "24") for given in answer]

    async def tokens(completion_ids):
        return torch.tensor([len(ids) for ids in completion_ids])

    rows = [{"prompt": "a", "answer": "24"}, {"prompt": [ASKED]}]
    loss = TaskCompletions(make_tokenizer(TURNS), reward=[length, right, tokens], reward_weights=[1, 10, 100])
    model = make_model(WRITES_24)
    assert loss(model, rows).tolist() == [312, 302]
    expected = {"reward": 307, "reward/length": 2, "reward/right": 1, "reward/tokens": 3}
    assert loss.metrics(model, rows, "test") == expected


def test_async_rewards_share_one_event_loop():
    gate = asyncio.Semaphore(1)

    async def judged(text, row):
        async with gate:
            await asyncio.sleep(0)
        return len(text)

    async def all_judged(completions, **_):
        return await asyncio.gather(*(judged(text, {}) for text in completions))

    async def in_a_notebook():
        return es.Completions(make_tokenizer(TURNS), reward=[all_judged, judged])(model, rows).tolist()

    model, rows = make_model(WRITES_24), [{"prompt": "a"}, {"prompt": "b"}]
    assert [asyncio.run(in_a_notebook()) for _ in range(2)] == [[4, 4], [4, 4]]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions, **_: 1.0, "must return a list with one value for each of its 1 completions"),
        (lambda completions, **_: completions, "must return numbers or None, not '24'"),
        (lambda completions, solution, **_: [1.0], "missing a required argument: 'solution'"),
        (lambda completions, **_: [completions[0][0]["content"]], "lists of messages only if the prompts are"),
    ],
)
def test_a_reward_in_trls_form_that_fails_says_why(reward, message):
    with pytest.raises(TrainingError, match=message):
        es.Completions(make_tokenizer(TURNS), reward=reward)(make_model(WRITES_24), [{"prompt": "a"}])
