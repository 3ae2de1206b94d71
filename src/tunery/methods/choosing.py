"""Which method a recipe means when it names none."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedConfig

from tunery.core.errors import SettingError
from tunery.data.encoders import labelled, pairs, rated
from tunery.data.readers import Opened
from tunery.data.schema import shapes
from tunery.data.schema.chats import is_messages
from tunery.data.schema.columns import Cells, Columns, names_in
from tunery.data.schema.formatting import Format
from tunery.data.schema.messages import fold
from tunery.data.schema.unused import first_rows
from tunery.models.networks.classifier import has_head
from tunery.models.networks.encoder import is_encoder
from tunery.settings.methods import MethodName

_SAMPLE_ROWS = 200


def choose_method(
    opened: Sequence[Opened],
    config: PreTrainedConfig,
    rewarded: bool,
    evaluation: bool = False,
    taught: bool = False,
) -> tuple[MethodName, str]:
    """The method, and the reason for it. The first source that has columns decides."""
    if taught:
        return "distill", "the recipe has a teacher"
    if rewarded:
        return "grpo", "the recipe has rewards"
    table = next((rows for rows in opened if not rows.running_text), None)
    if table is None:
        if has_head(config):
            return "classify", "the model is a classifier"
        if is_encoder(config):
            return "mlm", "the data is raw text and the model is a masked LM"
        return "text", "the data is raw text"
    source = table.source
    rows = Format(source).tables(first_rows(table, _SAMPLE_ROWS, shapes.ROLES))
    rows = shapes.usual_tables(
        rows, [[c] if isinstance(c, str) else c for c in (source.columns or {}).values()]
    )
    names = names_in(rows)
    given = {fold(role) for role in source.columns or {}}
    columns = {fold(name) for name in names}

    paired = pairs.has_pair(Columns(pairs.PairEncoder.roles, None).match(names))
    writes = not (has_head(config) or is_encoder(config))
    # A model that is only evaluated would be its own reference, and score the same on any rated answers.
    if writes and not (paired or evaluation) and (label := _verdict_column(rows, source.columns)):
        return "kto", f"'{label}' says whether each response is good or bad"
    if given & {"label", "text_pair"}:
        return "classify", "`columns` names a classifier's columns"
    if given & {"chosen", "rejected"} or ("completion" not in given and paired):
        if not writes:
            return "reward", "the rows have a chosen and a rejected response, and the model cannot generate"
        return "dpo", "the rows have a chosen and a rejected response"
    if has_head(config):
        return "classify", "the model is a classifier"
    if is_encoder(config):
        if len(names) <= 1:
            return "mlm", "the rows are plain text and the model is a masked LM"
        return "classify", "the data is a table and the model is an encoder"
    if not given and {"prediction", "probabilities"} <= columns:
        return "classify", "the rows are a classifier's predictions"
    # Instruction data often has a category too, which is not what it is for.
    roles = Columns(shapes.ROLES, None).match(names).keys()
    answered = {"messages", "input_ids", "instances"} & roles or {"prompt", "completion"} <= roles
    if not given and not answered:
        if label := next((name for name in names if fold(name) in labelled.LABEL_COLUMNS), None):
            return "classify", f"the rows have the label column '{label}'"
        headerless = len(names) > 1 and all(map(str.isdigit, columns))
        if headerless and (label := labelled.guess_label(rows, names)):
            return "classify", f"column {label} looks like a label"
    if answered and "desirable" in roles:
        return "sft", "the rows have completions to imitate"
    return "sft", "the rows have no labels or preferences to learn"


def _verdict_column(rows: list[dict[str, Any]], setting: Mapping[str, str | list[str]] | None) -> str | None:
    """The column that rates the rows' answers, if they have both."""
    try:
        columns = Columns(rated.RatedEncoder.roles, setting)
    except SettingError:  # it names another method's roles
        return None
    names = names_in(rows)
    roles = columns.match(names)
    if len(roles.get("desirable", ())) != 1 or not ("messages" in roles or "completion" in roles):
        return None
    plainly = "messages" in roles or "completion" in {*columns.given, *map(fold, names)}
    # Beside a mere question and answer, `columns.label` asks for a classifier of the two.
    if not plainly and "label" in columns.spelled:
        return None
    if roles.keys().isdisjoint(("messages", "prompt")) and not any(
        is_messages(row.get(roles["completion"][0])) for row in rows
    ):
        return None
    marks = [Cells(row, columns.match(row)).get("desirable") for row in rows]
    return roles["desirable"][0] if rated.are_verdicts(marks) else None
