import io
import shutil

import pytest
import torch
import transformers
from harness import EXACT
from small_runs import FLAGS, ROWS, SYSTEM, assert_as_in_training, train
from vision_models import picture

import tunery
from tunery.cli.main import main
from tunery.commands import chat


@pytest.fixture
def asked(monkeypatch):
    """The prompts that a chat samples from."""
    prompts, sample = [], chat.sample
    monkeypatch.setattr(chat, "sample", lambda n, p, **options: prompts.extend(p) or sample(n, p, **options))
    return prompts


def test_chat_answers_as_generate_does_with_the_runs_prompt_and_remembers(run, asked, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Say red 0\n\nSay more\n"))
    assert main(["chat", str(run.path), *FLAGS]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(run.model)
    messages, answers = [{"role": "system", "content": SYSTEM}], []
    for question, prompt in zip(("Say red 0", "Say more"), asked, strict=True):
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, mood="blue")["input_ids"]
        assert prompt.tolist() == ids
        new = model.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)[0, len(ids) :]
        answers.append(tokenizer.decode(new, skip_special_tokens=True).strip())
        messages.append({"role": "assistant", "content": answers[-1]})
    assert capsys.readouterr().out.splitlines() == answers


def test_a_long_chat_forgets_its_oldest_turns(tiny, asked, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(mark * 100 + "\n" for mark in "WXYZ")))
    assert main(["chat", str(tiny("gpt2")), "--max-new-tokens", "4", "--temperature", "1", *FLAGS]) == 0
    assert 200 < len(asked[-1]) <= 252
    last = transformers.AutoTokenizer.from_pretrained(tiny("gpt2")).decode(asked[-1])
    assert [mark for mark in "WXYZ" if mark * 100 in last] == ["Y", "Z"]


def test_a_refused_prompt_leaves_the_chat_as_it_was(tiny):
    conversation = chat.Conversation(str(tiny()), None, 0, {"max_new_tokens": 1, **EXACT})
    conversation.reply("red")
    with pytest.raises(tunery.TuneryError, match="Shorten it"):
        conversation.reply("x" * 300)
    assert [message["role"] for message in conversation.history] == ["user", "assistant"]


def test_a_model_without_a_template_continues_each_bare_line(tiny, tmp_path, asked, monkeypatch):
    folder = shutil.copytree(tiny(), tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    monkeypatch.setattr("sys.stdin", io.StringIO("red cat\nblue dog\n"))
    assert main(["chat", str(folder), "--max-new-tokens", "2", *FLAGS]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert [tokenizer.decode(prompt) for prompt in asked] == ["red cat", "blue dog"]


@pytest.mark.parametrize("chats", [False, True])
def test_a_run_on_bare_prompts_is_asked_bare_and_keeps_its_template(chats, tiny, tmp_path, asked):
    turns = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "cat"}]
    rows = [{"messages": turns} if chats else {"prompt": "red", "completion": "cat"}]
    run = tunery.train(model=tiny(), data=rows, bare_prompts=True, out=tmp_path / "run", **EXACT)
    assert main(["chat", str(run.path), "--prompt", "red", "--max-new-tokens", "1", *FLAGS]) == 0
    saved, first = (transformers.AutoTokenizer.from_pretrained(model) for model in (run.model, tiny()))
    assert saved.chat_template == first.chat_template
    templated = first.apply_chat_template(turns[:1], add_generation_prompt=True)
    assert asked[-1].tolist() == (templated if chats else first("red"))["input_ids"]


def test_chat_drops_the_runs_system_prompt_for_null(run, asked):
    assert main(["chat", str(run.path), "--prompt", "red", "--system", "null", *FLAGS]) == 0
    assert "system" not in transformers.AutoTokenizer.from_pretrained(run.model).decode(asked[0])


def test_an_encoder_decoder_run_is_scored_and_chats_as_it_was_trained(tiny, tmp_path, asked, monkeypatch):
    run = train(tiny("t5"), tmp_path, system="red:")
    assert_as_in_training(tunery.evaluate(run, **EXACT), run, [4])
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{ROWS[8]['ask']}\n{ROWS[9]['ask']}\n"))
    assert main(["chat", str(run.path), *FLAGS]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    assert [ids.tolist() for ids in asked] == [tokenizer(f"red:\n{r['ask']}").input_ids for r in ROWS[8:10]]


def test_an_encoder_without_a_head_cannot_chat(tiny, capsys, tmp_path):
    transformers.AutoModel.from_pretrained(tiny("bert")).save_pretrained(tmp_path)
    assert main(["chat", str(tmp_path), "--prompt", "red"]) == 2
    assert "cannot chat" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--temperature -1", "positive"), ("--prompt " + "x" * 300, "Shorten it"), ("--prompt \udcff", "UTF-8")],
    ids=["temperature", "long", "surrogate"],
)
def test_mistakes_are_refused_with_a_way_out(run, capsys, flags, message):
    assert main(["chat", str(run.path), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_image_size_scales_a_chats_images(tiny, asked, tmp_path):
    picture(0).resize((64, 64)).save(tmp_path / "a.png")
    command = [
        "chat",
        str(tiny("smolvlm")),
        "--image",
        str(tmp_path / "a.png"),
        "--prompt",
        "Say red",
        *FLAGS,
    ]
    for size in ([], ["--image-size", "16"]):
        assert main([*command, "--max-new-tokens", "1", *size]) == 0
    whole, small = ((prompt < 0).sum() for prompt in asked)
    assert 0 < small < whole
