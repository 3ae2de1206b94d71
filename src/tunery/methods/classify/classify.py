"""Classification and regression of texts and pairs, with the losses of the standard `transformers` heads.

Try: tunery train --model google-bert/bert-base-cased --data reviews.csv --eval.holdout 0.1
"""

from collections.abc import Sequence

from transformers import PreTrainedConfig

from tunery.core.console import notice, warn
from tunery.core.errors import ModelError, SettingError
from tunery.core.metric import ratio
from tunery.core.types import Label, Labelled, PreTrainedModel
from tunery.data.encoders.labelled import Expected, LabelledEncoder
from tunery.data.readers.base import Opened
from tunery.data.schema.labels import REGRESSION, Task, detect_task
from tunery.data.schema.messages import RowError
from tunery.data.store.prepare import Encoder
from tunery.methods.classify.head import LabelLoss, head_task, name_outputs, with_head
from tunery.methods.classify.metrics import label_metrics
from tunery.methods.method import Method, Resolved, Scores, Stores
from tunery.models.networks.classifier import ClassifierNetwork, has_head
from tunery.models.networks.encoder import is_encoder
from tunery.settings.model import HeadSettings


def _network(config: PreTrainedConfig) -> type[ClassifierNetwork]:
    if config.is_encoder_decoder:
        raise SettingError(
            f"method: classify needs an encoder or a decoder, and {config.model_type} is both. It can "
            "learn to generate the label: name the text and label with --columns.prompt and "
            "--columns.completion, under --method sft."
        )
    return ClassifierNetwork


def _encoder(job: Resolved, opened: Opened, evaluation: bool) -> Encoder:
    return LabelledEncoder(job.tokenizer, job.recipe, opened.source, expected(job, opened, evaluation))


def expected(job: Resolved, opened: Opened, evaluation: bool) -> Expected:
    if evaluation and not (_own_task(job) or job.config.problem_type):
        raise ModelError(f"{job.recipe.model} has no classification head to evaluate. Train it first.")
    task, class_names = head_task(job.config) if evaluation else _given_task(job.recipe), _class_names(opened)
    if labels := task.labels if task else job.recipe.labels:  # other names replace the data set's, by number
        class_names = {column: names for column, names in class_names.items() if {*names} <= {*labels}}
    return Expected(
        task,
        class_names,
        evaluation,
        job.keeps_columns(evaluation),
        token_types=getattr(job.config, "type_vocab_size", 0) > 1,
        reads_last_token=not is_encoder(job.config),
        lines=opened.running_text,
    )


def _adapt(job: Resolved, train: Stores) -> Resolved:
    task, own = (job.recipe.labels and _given_task(job.recipe)) or _detect(job, train), _own_task(job)
    if own and len(own.labels) != len(task.labels):
        if not isinstance(job.recipe.model, str):
            raise ModelError(
                f"model: the data needs a head with {len(task.labels)} outputs. Load the live model with "
                f"AutoModelForSequenceClassification and num_labels={len(task.labels)}, or give its name."
            )
        notice(f"The model's head predicts {own}, so it gets a new one.")
    return with_head(job.with_settings(task=task.kind, labels=list(task.labels)), task)


def _suits(job: Resolved, train: Stores) -> bool:
    task = head_task(job.config)
    try:
        for label in {repr(label): label for label in _labels(train)}.values():  # lists cannot be in a set
            task.target(label)
    except RowError:
        return False
    return True


def _labels(train: Stores) -> list[Label]:
    found = (info.label for store in train.values() for info in store.infos(Labelled))
    return [label for label in found if label is not None]


def _detect(job: Resolved, train: Stores) -> Task:
    given, own = job.recipe.labels, _own_task(job)
    # Numbers say nothing of what they stand for, so they never tie the data to the model's head.
    known: list[Sequence[str]] = [own.labels] if own and not own.labels[0].isdigit() else []
    known += [names for opened in job.rows for names in _class_names(opened).values()]
    task = detect_task(_labels(train), job.recipe.task, [given] if given else known)
    if given:
        task = Task(task.kind, tuple(given))
    notice(f"The model learns to predict {task}. If that is wrong, give --task or --labels.")
    if groups := task.lookalikes():
        alike = "; ".join(" and ".join(map(repr, group)) for group in groups[:5])
        warn(
            f"The labels {alike} differ only in case or whitespace, and are learned as separate classes. "
            "To merge them, list one spelling of each label in --labels."
        )
    return task


def _class_names(opened: Opened) -> dict[str, Sequence[str]]:
    kinds = {column: getattr(kind, "feature", kind) for column, kind in opened.features.items()}
    return {column: kind.names for column, kind in kinds.items() if hasattr(kind, "names")}


def _own_task(job: Resolved) -> Task | None:
    return head_task(job.config) if has_head(job.config) or not isinstance(job.recipe.model, str) else None


def _given_task(settings: HeadSettings) -> Task | None:
    """The task, if the recipe leaves nothing to detect. A label that does not suit it then spoils one row."""
    if settings.task and settings.labels:
        return Task(settings.task, tuple(settings.labels))
    return REGRESSION if settings.task == "regression" else None


def _configure(job: Resolved, model: PreTrainedModel) -> None:
    if not type(model).__name__.endswith("ForSequenceClassification"):
        raise ModelError(
            f"model: a {type(model).__name__} has no classification head. "
            "Load it with AutoModelForSequenceClassification, or give its name."
        )
    name_outputs(job, model)


METHOD = Method(
    network=_network,
    encoder=_encoder,
    objective=lambda job, network: LabelLoss(head_task(job.config)),
    scores=lambda job: Scores({"loss": ratio("loss", "count")} | label_metrics(head_task(job.config))),
    resolve=lambda job: job.with_defaults(lr=2e-4 if job.recipe.lora else 5e-5),
    adapt=_adapt,
    suits=_suits,
    configure=_configure,
    reads=("task", "labels", "long_rows", "dropout", "lora.dropout"),
)
