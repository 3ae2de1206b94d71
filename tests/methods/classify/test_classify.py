import numpy as np
import pytest
import torch
from cases.classify import CASES
from harness import EXACT, Rig, assert_agree
from stock import last_eval, stock_gradient
from tiny_models import labelled_rows, make_framing_tokenizer, write_jsonl
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import tunery
from tunery.core.errors import DataError, ModelError
from tunery.data.schema.labels import Task, detect_task
from tunery.evaluation.evaluator import Evaluator
from tunery.methods.classify.head import head_task
from tunery.methods.classify.metrics import label_metrics
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe


def job(model, data, **settings):
    return new_job(make_recipe({"model": str(model), "data": data, "method": "classify", **settings}))


def with_labels(labels):
    return [{"text": f"cat {number}", "label": label} for number, label in enumerate(labels)]


def with_stock_tokenizer_and_loss(rig):
    task, tokenizer = rig.objective.task, rig.job.tokenizer

    def inputs(example, part):
        row, target = example.info.columns, task.target(example.info.label)
        labels = target.argmax() if task.kind == "single_label" else target
        return {**tokenizer(row["text"], row.get("text_pair")), "labels": labels}, 1

    return stock_gradient(rig, inputs)


def assert_stock_gradient(rig):
    assert rig.network.backend.packed
    assert_agree(rig.gradient(micro_batch_tokens=10**6), with_stock_tokenizer_and_loss(rig))


@pytest.mark.parametrize("name", CASES)
def test_gradient_without_padding_is_that_of_the_stock_tokenizer_and_loss(name, tiny, tmp_path):
    rig = Rig(**CASES[name](tiny, tmp_path), eval={"holdout": 0.1})
    assert_stock_gradient(rig)
    shared = rig.network.lay_out(rig.examples).size < sum(example.tokens for example in rig.examples)
    assert shared == name.endswith("decoder")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["", "attention.self"], ids=["everywhere", "in attention"])
def test_with_dropout_the_gradient_has_the_stock_mean_and_variance(where, tiny, tmp_path):
    rig, draws = Rig(**CASES["classify-pairs"](tiny, tmp_path), eval={"holdout": 0.1}, dropout=0.3), 100
    for name, layer in rig.network.model.named_modules():
        if isinstance(layer, torch.nn.Dropout) and where not in name:
            layer.p = 0.0
    assert rig.network.backend.packed
    torch.manual_seed(0)
    ours = torch.stack([rig.gradient()[1] for _ in range(draws)])
    stock = torch.stack([with_stock_tokenizer_and_loss(rig)[1] for _ in range(draws)])
    variance = float(stock.var(0).sum())
    assert variance > 0 and float(ours.var(0).sum()) == pytest.approx(variance, rel=0.25)
    assert (ours.mean(0) - stock.mean(0)).square().sum() < 3 * (2 * variance / draws)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("roberta", {"intermediate_size": 32}),
        ("albert", {"intermediate_size": 32, "embedding_size": 8}),
        ("distilbert", {"hidden_dim": 32}),
        ("modernbert", {"intermediate_size": 32, "classifier_pooling": "mean", "local_attention": 4}),
    ],
)
def test_other_encoders_run_without_padding(kind, settings, tmp_path):
    tokenizer = make_framing_tokenizer("roberta")
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = AutoConfig.for_model(kind, **sizes, **settings, pad_token_id=1, initializer_range=0.1)
    for part in (config, tokenizer):
        part.save_pretrained(tmp_path)
    assert_stock_gradient(
        Rig(model=tmp_path, from_scratch=True, data=labelled_rows(9), eval={"holdout": 0.1})
    )


@pytest.mark.parametrize(("family", "lora"), [("bert", None), ("bert", {"rank": 4}), ("gpt2", {"rank": 4})])
def test_the_pipeline_gives_our_predictions_by_name(family, lora, tiny, tmp_path):
    rows, kept = labelled_rows(12), {}
    settings = {"lora": lora, "steps": 25, "lr": 1e-2, "dropout": 0, "eval": {"data": rows}}
    run = tunery.train(**EXACT, **settings, model=tiny(family), data=rows, out=tmp_path / "run")
    metrics, event = last_eval(run), run.metrics[-1]
    assert [metrics[f"eval/{name}"] for name in ("accuracy", "f1", "matthews")] == pytest.approx([1, 1, 1])
    assert event["confusion"]["eval"] == {
        "labels": ["bird", "cat", "dog"],
        "counts": (4 * np.eye(3)).tolist(),
    }

    texts = [row["text"] for row in rows]
    printed = pipeline("text-classification", str(run.model), device="cpu")(texts, batch_size=4)
    assert [found["label"] for found in printed] == [row["label"] for row in rows]
    # The tiny BERT comes without a pooler, so this holds under LoRA only if the adapter has the new one.
    assert -np.log([found["score"] for found in printed]).mean() == pytest.approx(
        metrics["eval/loss"], abs=1e-5
    )

    rig = Rig(model=run.path, data=rows, eval={"data": [{"text": text} for text in texts]})
    evaluator = Evaluator(rig.job, rig.job.sets["eval"])
    assert evaluator.run(rig.learner, lambda *_: None, kept.setdefault)[0]["metrics"] == {}
    assert [found["prediction"] for found in kept["eval"]] == [found["label"] for found in printed]
    assert [found["probability"] for found in kept["eval"]] == pytest.approx(
        [f["score"] for f in printed], 1e-4
    )


def test_a_head_of_another_size_is_replaced_and_a_fitting_one_keeps_its_order(tiny, tmp_path):
    names = {0: "DOG", 1: "CAT", 2: "BIRD"}
    model = AutoModelForSequenceClassification.from_pretrained(tiny("bert"), id2label=names)
    for part in (model, AutoTokenizer.from_pretrained(tiny("bert"))):
        part.save_pretrained(tmp_path / "model")
    kept = Rig(model=tmp_path / "model", data=labelled_rows(6)).network.stock
    assert kept.config.id2label == names and torch.equal(
        kept.classifier.weight.cpu(), model.classifier.weight
    )

    settings = {**EXACT, "data": with_labels(["ham", "spam"]), "steps": 1}
    run = tunery.train(**settings, model=tmp_path / "model", lora=True, out=tmp_path / "run")
    assert AutoModelForSequenceClassification.from_pretrained(run.model).config.id2label == {
        0: "ham",
        1: "spam",
    }
    with pytest.raises(ModelError, match="num_labels=2"):
        tunery.train(**settings, model=model, out=tmp_path / "live")


def test_a_decoder_reads_the_token_that_the_stock_model_reads(tiny):
    rows = [{"text": "red cat<|endoftext|>", "label": 0}, {"text": "a<|endoftext|> dog", "label": 1}]
    assert_stock_gradient(Rig(model=tiny("gpt2"), data=rows * 3, eval={"holdout": 0.1}))


@pytest.mark.parametrize(
    ("labels", "settings", "task", "names", "first"),
    [
        (["b", "A", "c"], {}, "single_label", ["A", "b", "c"], [0, 1, 0]),
        ([10, "2", 1.0], {}, "single_label", ["1", "2", "10"], [0, 0, 1]),
        ([True, False], {}, "single_label", ["False", "True"], [0, 1]),
        ([1, 0], {"labels": ["good", "bad"]}, "single_label", ["good", "bad"], [0, 1]),
        (["3.5", "4"], {}, "regression", ["value"], [3.5]),
        (range(5, 40), {}, "regression", ["value"], [5]),
        ([5, 1], {"task": "regression"}, "regression", ["value"], [5]),
        ([["b"], [], '["a", "b"]'], {}, "multi_label", ["a", "b"], [0, 1]),
        ([[0, 1, 0], [1, 1, 0]], {}, "multi_label", ["0", "1", "2"], [0, 1, 0]),
        (["c, a", "b"], {"task": "multi_label"}, "multi_label", ["a", "b", "c"], [1, 0, 1]),
    ],
)
def test_the_task_and_labels_are_detected_unless_given(labels, settings, task, names, first, tiny, capsys):
    found = job(tiny("bert"), with_labels(labels), **settings)
    assert (found.recipe.task, found.recipe.labels) == (task, names)
    assert head_task(found.config).target(found.stores["train"]["data"][0].info.label).tolist() == first
    assert f"learns to predict {head_task(found.config)}" in capsys.readouterr().err


@pytest.mark.parametrize("odd", ["0,25", "1,234.5", "1\xa0234,5", "8, 20"])
def test_numbers_with_separators_are_not_taken_for_classes(odd):
    with pytest.raises(DataError, match=f"'{odd}' could be a number.*--task"):
        detect_task(["3", odd], None, [])
    assert set(detect_task(["3", odd], "single_label", []).labels) == {"3", odd}


@pytest.mark.parametrize(
    ("labels", "settings", "problem"),
    [
        (["0.5", "N/A", "3.25"], {}, "'N/A' is not a number"),
        (["0.5", "N/A", "3.25"], {"task": "regression"}, "'N/A' is not a number"),
        (["cat", "fish", "dog"], {"labels": ["cat", "dog"]}, "'fish' is not one of 2 labels"),
        (["cat", ["cat", "dog"], "dog"], {"task": "single_label"}, "is a list"),
    ],
)
def test_a_label_that_does_not_suit_the_task_is_a_faulty_row(tiny, tmp_path, labels, settings, problem):
    file = write_jsonl(tmp_path / "rows.jsonl", with_labels(labels))
    with pytest.raises(DataError, match=rf"(?s)rows\.jsonl:2: .*{problem}.*--bad-rows skip"):
        job(tiny("bert"), file, **settings)
    found = job(tiny("bert"), file, **settings, bad_rows="skip")
    (store,) = found.stores["train"].values()
    assert [example.info.label for example in store] == labels[::2]
    assert found.recipe.labels in (["value"], ["cat", "dog"])


def test_a_word_among_classes_that_are_numbers_is_a_class():
    assert detect_task(["1", "other", "2"], None, []) == Task("single_label", ("1", "2", "other"))


def test_several_label_columns_are_flags(tiny, tmp_path):
    (tmp_path / "a.csv").write_text("text,rude,long\ncat,0,0\ndog,1,0\n")
    found = job(tiny("bert"), tmp_path / "a.csv", columns={"label": ["rude", "long"]})
    task = head_task(found.config)
    assert task == Task("multi_label", ("long", "rude"))
    assert task.target(found.stores["train"]["a"][1].info.label).tolist() == [0, 1]


def test_a_data_sets_class_names_and_hidden_labels_are_understood(tiny):
    datasets = pytest.importorskip("datasets")
    kinds = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["z", "a", "m"]))
    train, test = (datasets.Dataset.from_list(with_labels(labels), kinds) for labels in ([1, 0], [2, -1]))
    found = job(tiny("bert"), train, eval={"data": test})
    assert found.recipe.labels == ["z", "a", "m"]
    assert [example.info.label for example in found.sets["eval"]["eval"]] == ["m", None]


def test_every_row_is_accounted_for(tiny):
    rows = [*with_labels(["a", "b", None]), {"text": " ", "label": "a"}, {"text": "cat " * 9, "label": "b"}]
    found = job(tiny("bert"), [row | {"text_pair": row["text"][:3]} for row in rows], max_length=9)
    store = found.stores["train"]["data"]
    assert [[note["line"] for note in notes] for notes in (store.account.dropped, store.account.cut)] == [
        [3, 4],
        [5],
    ]
    (part,) = store[-1].parts
    assert found.tokenizer.decode(part.ids) == "<s>cat cat cat cat cat</s>cat</s>"
    assert part.types.tolist() == [0] * 7 + [1] * 2


def test_unusable_labels_are_refused_with_a_way_out(tiny, tmp_path):
    unseen = write_jsonl(tmp_path / "test.jsonl", with_labels(["cat", "fish"]))
    with pytest.raises(DataError, match=r"test\.jsonl:2: the label 'fish' is not one of 3 labels.*--labels"):
        job(tiny("bert"), labelled_rows(3), eval={"data": unseen})
    with pytest.raises(DataError, match=r"only \['a'\].*--labels"):
        job(tiny("bert"), with_labels("aa"))
    with pytest.raises(DataError, match=r"--columns\.text mr --columns\.label ref"):
        job(tiny("bert"), [{"mr": "cat", "ref": "dog"}])


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize(
    ("path", "rows", "labels", "shape"),
    [
        ("mrpc/dev.tsv", 408, 2, "pairs (text: #1 String, text_pair: #2 String, label: Quality)"),
        ("sentiment", 3000, 2, "texts (text: 1, label: 2)"),
        ("banking77/test.csv", 3080, 77, "texts (text: text, label: category)"),
    ],
)
def test_real_tables_need_only_a_model_and_data(family, path, rows, labels, shape, tiny, shared):
    found = job(tiny(family), shared / path, method=None)
    (store,) = found.stores["train"].values()
    assert (len(store), len(found.recipe.labels), store.account.shape) == (rows, labels, f"labelled {shape}")


def measured(task, true, predicted):
    records = [{"label": label, "prediction": guess} for label, guess in zip(true, predicted, strict=True)]
    metrics = label_metrics(task)
    rows = {name: np.asarray(metric.statistics(records), float) for name, metric in metrics.items()}
    return {name: m.value(rows[name].sum(0) if m.additive else rows[name]) for name, m in metrics.items()}


@pytest.mark.parametrize(("names", "used", "average"), [("ab", 2, "binary"), ("abcde", 4, "macro")])
def test_class_metrics_equal_scikit_learns(names, used, average):
    reference = pytest.importorskip("sklearn.metrics")
    true, predicted = np.random.default_rng(0).integers(used, size=(2, 50))
    task = Task("single_label", tuple(names))
    assert measured(task, [names[i] for i in true], [names[i] for i in predicted]) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(true, predicted),
            "f1": reference.f1_score(true, predicted, average=average),
            "matthews": reference.matthews_corrcoef(true, predicted),
        }
    )
    accuracy = label_metrics(task)["accuracy"]
    mistake = accuracy.statistics([{"label": "a", "prediction": "b"}])[0]
    assert accuracy.details(mistake)["confusion"]["counts"][0][1] == 1


def test_multi_label_metrics_equal_scikit_learns():
    reference = pytest.importorskip("sklearn.metrics")
    flags = np.random.default_rng(0).random((2, 50, 3)) < [0.2, 0.5, 0.7]
    true, predicted = ([np.array([*"abc"])[row].tolist() for row in side] for side in flags)
    assert measured(Task("multi_label", tuple("abc")), true, predicted) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(*flags),
            "f1": reference.f1_score(*flags, average="macro"),
            "f1_micro": reference.f1_score(*flags, average="micro"),
        }
    )


def test_correlations_equal_scipys():
    stats = pytest.importorskip("scipy.stats")
    true, predicted = np.random.default_rng(0).integers(9, size=(2, 50)) / 2  # with ties
    assert measured(Task("regression", ("value",)), map(str, true), predicted) == pytest.approx(
        {"pearson": stats.pearsonr(true, predicted)[0], "spearman": stats.spearmanr(true, predicted)[0]}
    )


def test_single_texts_for_a_model_of_pairs_are_warned_of(tiny, capsys):
    pairs = [row | {"text_pair": "dog"} for row in labelled_rows(3)]
    job(tiny("bert"), pairs, eval={"data": [pairs[0] | {"text_pair": "cat"}]})
    assert "Warning" not in capsys.readouterr().err
    job(tiny("bert"), pairs, eval={"data": labelled_rows(3)})
    assert "has single texts" in capsys.readouterr().err


def test_a_named_text_gets_no_second_one_unasked(tiny):
    rows = [row | {"passage": "dog"} for row in labelled_rows(3)]
    for columns, pairs in (({"label": "label"}, True), ({"text": "text"}, False)):
        (store,) = job(tiny("bert"), rows, columns=columns).stores["train"].values()
        assert store.account.text_pairs == pairs
