"""Every chat template that the trl package ships: answers, calls and their ends are learnt, and nothing else."""

import importlib.metadata
import re

import pytest
import tokenizers
import transformers

from rankdeck.runner.train.cells import Notes
from rankdeck.runner.train.errors import UsageError
from rankdeck.runner.train.examples import Chat
from rankdeck.runner.train.task import IGNORED
from rankdeck.runner.train.tokens import tokenize

TEMPLATES = {
    path.stem: path.read_text()
    for path in importlib.metadata.files("trl")
    if path.parent.name == "chat_templates" and path.suffix == ".jinja"
}
TAG = r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]+\]"
ROLES = ("system", "user", "assistant", "model")
TOOL = {
    "type": "function",
    "function": {
        "name": "lamp",
        "description": "GIVEN tool",
        "parameters": {"type": "object", "properties": {"room": {"type": "string", "description": "Where"}}},
    },
}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(room, number="abcdefghi"):
    return {"id": number, "type": "function", "function": {"name": "lamp", "arguments": {"room": room}}}


def result(content, number="abcdefghi"):
    return said("tool", content, tool_call_id=number, name="lamp")


# Each with what the runs of learnt tokens must hold. The first answer, "a", also occurs in the words around it.
CHATS = {
    "short": (
        [
            said("system", "GIVEN rules"),
            *(said("user", "GIVEN a or b?"), said("assistant", "a")),
            *(said("user", "GIVEN again"), said("assistant", "SHOWN only", weight=0)),
            *(said("user", "GIVEN: say Yes"), said("assistant", " Yes\n")),
        ],
        ["a", "Yes"],
    ),
    "thinking": (
        [
            *(said("user", "GIVEN one"), said("assistant", "<think>\nHm.\n</think>\n\nFirst")),
            *(said("user", "GIVEN two"), said("assistant", "<think>\nWell.\n</think>\n\nSecond")),
        ],
        ["First", "Second"],
    ),
    "calls": (
        [
            *(said("user", "GIVEN light"), said("assistant", "", tool_calls=[call("porch")])),
            *(result("GIVEN lit"), said("assistant", "Done")),
            *(said("user", "GIVEN more"), said("assistant", "", tool_calls=[call("attic", "bcdefghij")])),
        ],
        ["porch", "Done", "attic"],
    ),
    "text beside a call": (
        [
            *(said("user", "GIVEN light"), said("assistant", "Wait", tool_calls=[call("porch")])),
            *(result("GIVEN lit"), said("assistant", "Done")),
        ],
        ["porch", "Done"],
    ),
}


def tokenizer_for(template):
    """Bytes, and a token for each tag of the template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(alphabet)}, []))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_special_tokens(sorted({*re.findall(TAG, template), *(f"<|{role}|>" for role in ROLES)}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )


def learnt_runs(tokenizer, messages, tools=None, **settings):
    """The text of each run of learnt tokens, and the tags on which the final model stops."""
    samples = tokenize([Chat("line 1", messages, tools)], tokenizer, 10**5, "data", Notes(), **settings)
    runs = [[]]
    for label in samples.load([0])[1][0].tolist():
        if label != IGNORED:
            runs[-1].append(label)
        elif runs[-1]:
            runs.append([])
    return [tokenizer.decode(run) for run in runs if run], {tokenizer.decode([each]) for each in samples.stops}


# The tags that end a turn, and some that open one, in all those templates.
ENDS = [
    "<eos>",
    "</s>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|user|>",
    "<|observation|>",
    "<|END_OF_TURN_TOKEN|>",
    "<end_of_utterance>",
    "</assistant>",
    "<|content_model_end_sampling|>",
    "<｜end▁of▁sentence｜>",
]
OPENINGS = r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|assistant\|>|\[/?INST\]|<\|START_OF_TURN|Assistant"


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_is_learnt_to_its_end_and_nothing_else(name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    for kind, (messages, answers) in CHATS.items():
        runs, stops = learnt_runs(tokenizer, messages, [TOOL] if "call" in kind else None)
        # Where a template writes text after a call's result, that makes a run of its own.
        runs = [run for run in runs if run != "Wait<turn|>"]
        assert len(runs) == len(answers), (kind, runs)
        for run, answer in zip(runs, answers, strict=True):
            assert answer in re.sub(TAG, "", run) or f'"{answer}"' in run, (kind, run)
            assert run.endswith(tuple(ENDS)), (kind, run)
            assert not re.search(f"GIVEN|SHOWN|{OPENINGS}", run), (kind, run)
        assert runs[-1].endswith(tuple(stops))
        assert stops <= set(ENDS)


def test_the_package_has_the_templates_that_rewrite_earlier_turns():
    assert {"qwen3", "gptoss", "glm4moe", "phi3_5", "nemotron_3_nano"} <= TEMPLATES.keys()


def test_qwen3_to_the_letter():
    runs, stops = learnt_runs(tokenizer_for(TEMPLATES["qwen3"]), CHATS["calls"][0], [TOOL])
    written = '<tool_call>\n{{"name": "lamp", "arguments": {{"room": "{}"}}}}\n</tool_call><|im_end|>'.format
    assert runs == [written("porch"), "Done<|im_end|>", "<think>\n\n</think>\n\n" + written("attic")]
    assert stops == {"<|im_end|>", "<eos>"}


def test_a_question_that_the_template_looks_into_is_still_told_from_the_answer():
    messages = [said("user", "Go"), said("assistant", "On"), said("user", "<tool_response>\nlit\n</tool_response>")]
    runs, _ = learnt_runs(tokenizer_for(TEMPLATES["qwen3"]), [*messages, said("assistant", "Done")])
    assert runs == ["On<|im_end|>", "<think>\n\n</think>\n\nDone<|im_end|>"]


def test_answers_may_open_a_conversation_and_follow_one_another():
    messages = [said("assistant", "Hello"), said("user", "Hello"), said("assistant", "Hello"), said("assistant", "Ho")]
    runs, _ = learnt_runs(tokenizer_for(TEMPLATES["qwen2_5"]), messages)
    assert runs == ["Hello<|im_end|>", "Hello<|im_end|>", "Ho<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATES["gptoss"], "leaves out a tool call"),
        ("{% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}", "leaves out an answer"),
        ("{% for m in messages %}{{ m.content | length }} {{ m.content }}<eos>{% endfor %}", "cannot be told from"),
    ],
    ids=["second call", "no answers", "lengths"],
)
def test_what_cannot_be_learnt_exactly_is_refused(template, message):
    calls = [call("porch"), call("hall", "bcdefghij")]
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        learnt_runs(tokenizer_for(template), [said("user", "Light"), said("assistant", "", tool_calls=calls)])


def test_a_model_that_cannot_be_given_a_new_stop_learns_to_write_its_own():
    tokenizer = tokenizer_for(TEMPLATES["qwen2_5_base"])
    messages, end = CHATS["short"][0][1:3], tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert learnt_runs(tokenizer, messages, fixed_stops=set())[0] == ["a<|im_end|><eos>"]
    assert learnt_runs(tokenizer, messages, fixed_stops={end})[0] == ["a<|im_end|>"]
