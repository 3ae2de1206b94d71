"""Layouts, kinds of photo, bad rows and the cache."""

import base64
import io
import json
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from tiny_models import TEMPLATE, write_jsonl
from vision_models import picture

from tunery.commands.inspect import describe
from tunery.core.errors import DataError, SettingError
from tunery.core.images import images_in
from tunery.data.images import album, decoding, sources
from tunery.data.images.decoding import decode, measure
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe

ROW = {"prompt": "<image>Say", "completion": "cat", "images": ["a.png"]}


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


FILE = saved(picture(0))
BASE64 = base64.b64encode(FILE).decode()


@pytest.fixture
def start(tiny, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)

    def start(*rows, family="qwen3_vl", **settings):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        return new_job(make_recipe({"model": str(tiny(family)), "data": str(data), **settings}))

    return start


def store_of(job):
    (store,) = job.stores["train"].values()
    return store


def first_picture(job):
    return np.asarray(job.album.picture(images_in(store_of(job)[0].parts[0].ids)[0].key))


def chat(content, **columns):
    return {
        "messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "cat"}]
    } | columns


def test_every_layout_gives_the_same_ids(start):
    uri, say = f"data:image/png;base64,{BASE64}", {"type": "text", "text": "Say"}
    parts = [
        {"type": "image_url", "image_url": {"url": uri, "detail": "low"}},
        {"type": "image_url", "image_url": "a.png"},
        {"type": "input_image", "image_url": uri},
        *({"type": "image", key: "a.png"} for key in ("image", "path", "url")),
        {"type": "image", "base64": BASE64},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
        {"image": {"format": "png", "source": {"bytes": BASE64}}},
        {"inlineData": {"mimeType": "image/png", "data": BASE64}},
    ]
    llava = [{"from": "human", "value": "<image>Say"}, {"from": "gpt", "value": "cat"}]
    rows = [
        *(chat([part, say]) for part in parts),
        chat([{"type": "image", "text": None}, say], images=[uri]),
        chat("<image>Say", images=[{"bytes": None, "path": "a.png"}]),
        chat("Say", image="a.png"),
        {"messages": json.dumps(llava), "image": "a.png"},
    ]
    store = store_of(start(*rows, **{"eval.holdout": 0}))
    assert {e.parts[0].ids.tobytes() for e in store} == {store_of(start(ROW))[0].parts[0].ids.tobytes()}
    assert (len(store), store.account.images, store.account.notices) == (len(rows), 1, [])


def test_bytes_and_live_images(start, tmp_path):
    datasets = pytest.importorskip("datasets")
    row = {"question": "Say", "answer": "cat"}
    table = pyarrow.Table.from_pylist([row | {"image": {"bytes": FILE, "path": "gone.png"}}])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    column = datasets.Dataset(table).cast_column("image", datasets.Image())
    flipped = {"format": lambda row: row | {"image": row["image"].rotate(180)}}
    for data, settings, expected in [
        (str(tmp_path / "rows.parquet"), {}, picture(0)),
        (column, {}, picture(0)),
        (column, flipped, picture(0).rotate(180)),
        ([row | {"photo": FILE}], {"columns.images": "photo"}, picture(0)),
        *(([row | {"images": [picture(n)]}], {}, picture(n)) for n in (0, 3)),
    ]:
        assert np.array_equal(first_picture(start(data=data, **settings)), expected)
    assert isinstance(column[0]["image"], Image.Image)
    assert len({store_of(start(data=[row | {"image": picture(0)}])).path for _ in range(2)}) == 1


def test_pairs_and_prompts_hold_their_images(start):
    (pair,) = store_of(start({"prompt": "Say", "chosen": "cat", "rejected": "dog", "image": "a.png"}))
    asked = chat(
        [{"type": "image", "url": f"data:image/png;base64,{BASE64}"}, {"type": "text", "text": "Say"}]
    )
    (prompt,) = store_of(start(asked, rewards=["exact_match"], train_on="all"))
    assert pair.prompt.tolist() == prompt.prompt.tolist() == store_of(start(ROW))[0].prompt.tolist()
    assert [len(images_in(part.ids)) for part in pair.parts] == [1, 1]
    (rated,) = store_of(start(ROW | {"label": True}, method="kto"))
    assert rated.prompt.tolist() == pair.prompt.tolist()
    assert prompt.info.given == [{"role": "user", "content": "<image>Say"}]
    assert BASE64[:40] not in str(prompt.info)
    assert not prompt.parts[0].weights[prompt.parts[0].ids < 0].any()


def test_photos_come_upright_opaque_and_in_rgb():
    upright = Image.new("RGB", (16, 32), "blue")
    upright.paste("red", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    files = [
        saved(upright.rotate(90, expand=True), kind, exif=exif) for kind in ("JPEG", "PNG", "WEBP", "TIFF")
    ]
    for file in [*files, saved(upright.convert("CMYK"), "JPEG")]:
        assert measure(file) == decode(file).size == (16, 32)
        assert np.allclose(decode(file).getpixel((8, 4)), (255, 0, 0), atol=12)
    for file, shade in [
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), 255),
        (saved(Image.new("LA", (4, 4), (0, 128))), 127),
        (saved(Image.new("P", (4, 4)), "GIF", transparency=0), 255),
        (saved(Image.new("L", (4, 4), 90)), 90),
        (saved(Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))), 100),
    ]:
        assert decode(file).getpixel((0, 0)) == (shade,) * 3


def test_bad_rows_are_named_with_their_lines(start, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 5000)
    files = {"text": b"<html>", "short": FILE[:-200], "half": saved(picture(0, (64, 64)), "JPEG")[:-400]}
    files |= {"large": saved(Image.new("1", (80, 80))), "thin": saved(Image.new("L", (300, 1)))}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    reasons = {"gone.png": "no file", "text": "no image of", "short": "damaged", "half": "damaged"}
    reasons |= {"large": "pixels", "thin": "300×1", "http://127.0.0.1/a": "--image-urls", ".": "no file"}
    bad = [(chat("<image>", images=[name]), reason) for name, reason in reasons.items()]
    shown = {"role": "assistant", "content": [{"type": "image", "path": "a.png"}]}
    bad += [
        (chat("<image><image>", images=["a.png"]), "marks is 2, and 'images' holds 1"),
        (chat("<image>", images=["a.png"] * 2), "marks is 1, and 'images' holds 2"),
        (chat([{"type": "image"}]), "to fill is 1"),
        (chat("<image>", images=[]), "no image"),
        (chat("<image>"), "no image"),
        (chat("<|image_pad|>", images=["a.png"]), "take for an image"),
        (chat("<|image_pad|>"), "take for an image"),
        (chat(f"\ufdd0{'0' * 15}:9x9\ufdd1"), "U+FDD0"),
        (chat("Say", images=["a.png"], videos=["a.mp4"]), "'videos'"),
        ({"messages": [{"role": "user", "content": "Say"}, shown]}, "a response holds an image"),
    ]
    dropped = store_of(
        start(chat("Say", image="a.png"), *(row for row, _ in bad), bad_rows="skip")
    ).account.dropped
    assert [note["line"] for note in dropped] == list(range(2, len(bad) + 2))
    for note, (_, reason) in zip(dropped, bad, strict=True):
        assert reason in note["reason"]
    with pytest.raises(DataError, match=r"rows\.jsonl:2: the image 'gone\.png' in 'images'"):
        start(ROW, ROW | {"images": ["gone.png"]})


def test_what_takes_no_images_says_so(start, tmp_path):
    with pytest.raises(DataError, match="reads no images"):
        start(ROW, family="llama")
    with pytest.raises(DataError, match="no prompt"):
        start({"text": "cat", "image": "a.png"})
    with pytest.raises(SettingError, match="text cannot take"):
        start({"text": "cat", "image": "a.png"}, method="text")
    (tmp_path / "plain.jinja").write_text(TEMPLATE)
    with pytest.raises(DataError, match="takes image parts"):
        start(ROW, template=str(tmp_path / "plain.jinja"))


@pytest.mark.parametrize("stray", ["<image>", "<|image_pad|>"])
def test_a_stray_mark_is_a_bad_row_however_late_the_first_image_comes(start, monkeypatch, stray):
    monkeypatch.setattr("tunery.data.store.prepare._CHUNK_ROWS", 2)
    rows = [chat(f"Say {stray}"), *[chat("Say")] * 20]
    assert len(store_of(start(*rows))) == 21
    with pytest.raises(DataError, match=r"rows\.jsonl:1: .*image"):
        start(*rows, chat("Say", image="a.png"))
    account = store_of(start(*rows, chat("Say", image="a.png"), bad_rows="skip")).account
    assert ([note["line"] for note in account.dropped], account.kept, account.images) == ([1], 21, 1)


@pytest.mark.parametrize("method", ["classify", "text"])
def test_methods_for_text_refuse_an_image_however_late(start, method):
    rows = [{"text": "cat", "label": n % 2} for n in range(250)]
    rows[-1]["image"] = "a.png"
    with pytest.raises(DataError, match=r"rows\.jsonl:250: 'image' holds images"):
        start(*rows, family="smolvlm" if method == "text" else "gemma3_vl", method=method)


def test_an_empty_chat_does_not_crash(start):
    rows = chat("Say"), {"messages": [], "image": "a.png"}, {"messages": [], "prediction": "cat"}
    assert [note["line"] for note in store_of(start(*rows, bad_rows="skip")).account.dropped] == [2, 3]


def test_a_cut_takes_an_image_whole_with_its_frame(start):
    row = {"messages": chat("Say")["messages"] + chat("red<image>")["messages"], "images": ["a.png"]}
    job = start(row, family="smolvlm")
    whole = store_of(job)[0].parts[0].ids
    ((_, places),) = images_in(whole)
    opens, closes = places[0] - 2, places[-1] + 2
    for limit, kept in [(opens + 1, opens), (places[5], opens), (closes - 1, opens), (closes, closes)]:
        (part,) = store_of(start(row, family="smolvlm", max_length=int(limit), train_on="all"))[0].parts
        assert part.ids.tolist() == whole[:kept].tolist()
        assert not part.weights[opens:].any()
    assert "red<fake_token_around_image><row_1_col_1><image " in describe(job, 1)["examples"][0]["text"]
    assert ": 20 tokens><fake_token_around_image><|im_end|>" in describe(job, 1)["examples"][0]["text"]


@pytest.mark.parametrize(("family", "before", "after"), [("smolvlm", 20, 4), ("qwen3_vl", 16, 4)])
def test_image_size_lowers_the_tokens(start, family, before, after):
    for size, tokens in ((4000, before), (16, after)):
        assert (store_of(start(ROW, family=family, image_size=size))[0].prompt < 0).sum() == tokens


def test_the_cache_notices_each_change_of_an_image(start, tmp_path):
    rows = ROW, ROW | {"prompt": "Both", "images": ["b.png", "c.png"]}
    first = store_of(start(*rows, bad_rows="skip"))
    assert store_of(start(*rows, bad_rows="skip")).path == first.path
    seen = {first.path}
    for number, name in enumerate(["b.png", "c.png", "c.png", "a.png"], 1):
        picture(number).save(tmp_path / name)
        seen.add(store_of(job := start(*rows, bad_rows="skip")).path)
    assert (len(seen), len(store_of(job))) == (5, 2)
    assert np.array_equal(first_picture(job), picture(4))


def test_only_so_much_is_decoded_ahead(start, tmp_path, monkeypatch):
    monkeypatch.setattr(album, "AHEAD_BYTES", 1)
    job = start(data=[ROW | {"images": [picture(n)]} for n in range(4)])
    keys = [images_in(example.prompt)[0].key for example in store_of(job)]
    job.album.prefetch(keys)
    assert [ahead.result() is not None for ahead in job.album._ahead.values()] == [True, False, False, False]
    assert [job.album.inputs(key)["image_grid_thw"][0, 2] for key in keys] == [8, 8, 4, 8]


def test_addresses_are_fetched_when_allowed(start, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        good, gone = (ROW | {"images": [f"http://127.0.0.1:{server.server_port}/{n}.png"]} for n in "ab")
        try:
            assert np.array_equal(first_picture(start(good, image_urls=True)), picture(0))
            with pytest.raises(DataError, match="404"):
                start(gone, image_urls=True)
            monkeypatch.setattr(sources, "MAX_BYTES", 100)
            with pytest.raises(DataError, match="over the limit"):
                start(good, good, image_urls=True)
        finally:
            server.shutdown()


def test_the_processors_template_is_taken_only_for_images(start, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_vl"), tmp_path / "model")
    own = "Say " + (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    assert start(chat("Say"), model=str(folder)).tokenizer.chat_template == TEMPLATE
    assert start(chat("Say"), chat("Say", image="a.png"), model=str(folder)).tokenizer.chat_template == own
