import contextlib
import csv
import json
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rankdeck.runner.train import corpus, records, textfile
from rankdeck.runner.train.cells import Notes
from rankdeck.runner.train.errors import UsageError
from rankdeck.runner.train.examples import Chat, Columns, Pair, Text
from rankdeck.runner.train.options import parse
from rankdeck.runner.train.records import read_source
from rankdeck.runner.train.task import IGNORED
from rankdeck.runner.train.tokens import tokenize

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "Two"},
    {"role": "user", "content": "Three?"},
    {"role": "assistant", "content": "Three"},
]


def read(path, *flags, split=0):
    columns = Columns(parse(flags), Notes())
    return list(columns.examples(read_source(str(path), None, columns.is_header)[split]))


def read_content(tmp_path, name, content, *flags):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(tmp_path / name, *flags)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"prompt": "Sum, é?", "completion": 4}\r\n\r\n'),
        ("a.jsonl", '\ufeff{"Question": "Sum, é?", "Answer": "4", "id": 1}'),
        ("a.json", '[\n  {\n    "instruction": "Sum, é?",\n    "input": "",\n    "output": "4"\n  }\n]\n'),
        ("a.jsonl", '{"instruction": "Sum, é?", "input": NaN, "output": "4"}'),
        ("a.csv", 'prompt,completion\n"Sum, é?",4\n'),
        ("a.csv", '```csv\nprompt,completion\n"Sum, é?",4\n```\n'),
        ("a.json", '```json\n[{"prompt": "Sum, é?", "completion": "4"}]\n```'),
        ("a.csv", 'prompt, completion\n"Sum, é?", 4\n'),
        ("a.CSV", "My questions;\n\nPrompt;Completion;\r\nSum, é?;4;\r\n;;\r\n"),
        ("a.tsv", "prompt\tcompletion\nSum, é?\t4\n".encode("utf-16")),
    ],
)
def test_a_pair_as_people_save_it(tmp_path, name, content):
    (pair,) = read_content(tmp_path, name, content)
    assert (pair.prompt, pair.completion) == ("Sum, é?", "4")


def test_columns_by_flag(tmp_path):
    content = "de,en,text\nja,yes,\n"
    (pair,) = read_content(tmp_path, "a.csv", content, "--prompt-column", "de", "--completion-column", "en")
    (text,) = read_content(tmp_path, "a.csv", content, "--text-column", "en")
    assert (pair.prompt, pair.completion, text.text) == ("ja", "yes", "yes")


def test_one_column_may_hold_unquoted_commas(tmp_path):
    examples = read_content(tmp_path, "a.csv", 'text\nOne, two\n"Three; four"\n')
    assert [each.text for each in examples] == ["One, two", "Three; four"]


def test_sharegpt_is_chat(tmp_path):
    row = {"conversations": [{"from": "human", "value": "Two?"}, {"from": "gpt", "value": "Two"}]}
    assert read_content(tmp_path, "a.jsonl", json.dumps(row))[0].messages == TURNS[1:3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": }\n', "a.jsonl, line 3: the JSON"),
        ("a.json", '```\n[{\n"text": "a" // one\n}]\n```', "line 2: .* at line 3, column 13 .'// one'"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', "line 2: expected an object"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: .* found 'body'"),
        ("a.jsonl", '{"text": true}', "line 1: text must be text, not true"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .* surrogate"),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', "line 1: message 1 has no role"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the array is not closed"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: expected 2 cells, but found 3"),
        ("a.csv", 'text\nfine\n"open\nmore\n', "line 3: a quote is not closed"),
        ("a.csv", "a,b\n1,2\n", "line 1: found no header"),
        ("a.csv", "text,Text\n1,2\n", "line 1: two columns"),
        ("a.txt", "fine\ncafé\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", " \n", "is empty"),
        ("a.xlsx", "PK", "unknown kind"),
    ],
)
def test_bad_data_names_its_file_and_line(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read_content(tmp_path, name, content)


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(UsageError, match="does not exist"):
        read("data/absent.jsonl")


def test_a_folder_is_read_in_order(tmp_path):
    for name in ("b.txt", "a.md", "README.md", ".hidden.txt"):
        (tmp_path / name).write_text(name)
    assert [each.text for each in read(tmp_path)] == ["a.md", "b.txt"]


def test_a_datasets_folder_brings_its_own_held_out_split(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert [read(tmp_path, split=split)[0].text for split in (0, 1)] == ["train", "validation"]


def test_an_empty_training_split_is_not_replaced_by_the_held_out_one(monkeypatch):
    monkeypatch.setattr(records, "load_splits", lambda *_: ([], [{"text": "held"}]))
    assert read("some/name") == []


cells = st.text(st.characters(codec="utf-8", exclude_characters="\0\r")).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_pairs_survive_csv_and_json(tmp_path, pairs, delimiter):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "completion"), *pairs])
    lines = [json.dumps({"prompt": prompt, "completion": answer}, ensure_ascii=False) for prompt, answer in pairs]
    for examples in (read(tmp_path / "a.csv"), read_content(tmp_path, "a.jsonl", "\n".join(lines))):
        assert [(each.prompt, each.completion) for each in examples] == pairs


encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@given(cells, encodings, st.sampled_from(["\n", "\r\n", "\r"]))
def test_any_text_survives_its_encoding_and_line_ends(tmp_path, text, encoding, line_end):
    (read_back,) = read_content(tmp_path, "a.txt", f"{text}\n".replace("\n", line_end).encode(encoding))
    assert read_back.text == text


@given(st.lists(cells, min_size=1, max_size=4), st.sampled_from([None, 2, "\t"]), st.booleans(), encodings)
def test_any_chats_survive_a_json_array(tmp_path, answers, indent, escaped, encoding):
    chats = [[{"role": "assistant", "content": answer}] for answer in answers]
    text = json.dumps([{"messages": chat} for chat in chats], indent=indent, ensure_ascii=escaped)
    assert [each.messages for each in read_content(tmp_path, "a.json", text.encode(encoding))] == chats


keys = st.sampled_from(["text", "messages", "prompt", "completion", "instruction", "input", "output"])
message_keys = st.sampled_from(["role", "from", "content", "value", "text", "tool_calls"])
values = st.recursive(
    st.sampled_from([None, True, 0, 1.5, float("nan"), "", "a", "assistant", "[{}]", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(message_keys, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(keys, values, max_size=3))
def test_any_row_gives_an_example_of_real_text_or_a_plain_error(row):
    with contextlib.suppress(UsageError):
        for example in Columns(parse([]), Notes()).examples([("here", row)]):
            parts = example.messages if isinstance(example, Chat) else [vars(example)]
            texts = [part.get(name, "") for part in parts for name in ("content", "text", "prompt", "completion")]
            assert all(each.encode() not in (b"None", b"nan", b"True") for each in texts)


fragments = [
    b"text",
    b'"text"',
    b'"messages"',
    b"prompt,completion",
    b"\xff\xfe",
    b"```",
    *(bytes([b]) for b in b'{}[]:,;"\n\r1 '),
]


@given(st.lists(st.sampled_from(fragments) | st.binary(max_size=2)), st.sampled_from(["a.csv", "a.json", "a.txt"]))
def test_any_bytes_give_examples_or_a_plain_error(tmp_path, pieces, name):
    with contextlib.suppress(UsageError):
        assert all(name in each.place for each in read_content(tmp_path, name, b"".join(pieces)))


@pytest.fixture
def tokenizer(tiny_llama):
    return transformers.AutoTokenizer.from_pretrained(tiny_llama)


def learnt(tokenizer, examples, length=200, notes=None):
    """For each sample, the text that the loss is taken on."""
    samples = tokenize(examples, tokenizer, length, "data", notes or Notes())
    _, labels = samples.load(list(samples.ids))
    assert (labels != IGNORED).sum() == samples.weight(samples.ids)
    return [tokenizer.decode(row[row != IGNORED]) for row in labels]


def test_the_loss_is_on_the_completion_even_where_tokens_merge(tokenizer):
    assert learnt(tokenizer, [Pair("", "Sure?", "no"), Pair("", "Sure? ", "yes")]) == ["no</s>", " yes</s>"]


def test_the_loss_is_on_every_answer_of_a_chat(tokenizer):
    assert learnt(tokenizer, [Chat("", TURNS)]) == ["Two</s>Three</s>"]


def test_a_template_that_rewrites_earlier_turns(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{% if loop.last %}<think>{% endif %}{{ m.content }}</s>{% endfor %}"
    )
    assert learnt(tokenizer, [Chat("", TURNS)]) == ["Two</s>Three</s>"]


def test_a_template_that_writes_todays_date_gives_the_same_samples_every_day(tokenizer):
    template = tokenizer.chat_template
    tokenizer.chat_template = "26 Jul 2024, 2024" + template
    expected = tokenize([Chat("", TURNS)], tokenizer, 200, "data", Notes()).fingerprint
    dated = tokenizer.chat_template = """{{ strftime_now("%d %b %Y") }}, {{ strftime_now('%Y') }}""" + template
    assert tokenize([Chat("", TURNS)], tokenizer, 200, "data", Notes()).fingerprint == expected
    assert tokenizer.chat_template == dated


def test_a_tokenizer_with_no_template_gets_a_plain_one(tokenizer):
    tokenizer.chat_template = None
    assert learnt(tokenizer, [Chat("", TURNS)]) == ["Two</s>Three</s>"]


def test_a_template_that_refuses_names_the_line(tokenizer):
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(UsageError, match=r"line 7: .*roles must alternate"):
        learnt(tokenizer, [Chat("a.jsonl, line 7", TURNS)])


def test_plain_text_is_packed(tokenizer):
    assert learnt(tokenizer, [Text("", "abcdef"), Text("", ""), Text("", "gh")], 4) == ["bcd", "f</s>g", "</s>"]


def test_long_samples_are_cut_or_left_out_with_a_note(tokenizer):
    notes = Notes()
    assert learnt(tokenizer, [Pair("line 1", "a", "bcdefgh"), Pair("line 2", "abcdefg", "h")], 5, notes) == ["bcd"]
    cut, dropped = notes.lines()
    assert cut.endswith("cut short: line 1")
    assert "left out" in dropped


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_samples_are_the_same_read_in_pieces_and_mapped_from_disk(tokenizer, tmp_path, monkeypatch, name):
    rows = [{"text": f'Say yes, "é" {n}\n\ntimes 🙂 ', "rank": None} for n in range(30)]
    content = {
        "a.txt": "".join(row["text"] for row in rows) + "\n\n",
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "a.json": json.dumps(rows),
        "a.csv": "text\n" + "".join('"' + row["text"].replace('"', '""') + '"\n' for row in rows),
    }
    (tmp_path / name).write_bytes(content[name].replace("\n", "\r\n").encode())
    whole = tokenize(read(tmp_path / name), tokenizer, 20, "data", Notes())
    monkeypatch.setattr(textfile, "PIECE", 23)
    monkeypatch.setattr(corpus, "BLOCK_TOKENS", 100)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    mapped = tokenize(read(tmp_path / name), tokenizer, 20, "data", Notes())
    assert mapped.fingerprint == whole.fingerprint
    assert mapped.load(list(mapped.ids))[1].equal(whole.load(list(whole.ids))[1])
    assert str(tmp_path / "cache") in Path("/proc/self/maps").read_text()
    assert not list((tmp_path / "cache").iterdir())
