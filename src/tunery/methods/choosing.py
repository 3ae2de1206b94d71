"""Which method a recipe means when it names none."""

from collections.abc import Sequence

from transformers import PreTrainedConfig

from tunery.data.encoders import labelled, pairs
from tunery.data.readers import Opened
from tunery.data.schema import shapes
from tunery.data.schema.columns import Columns, names_in
from tunery.data.schema.formatting import Format
from tunery.data.schema.messages import fold
from tunery.data.schema.unused import first_rows
from tunery.models.networks.classifier import has_head
from tunery.models.networks.encoder import is_encoder
from tunery.settings.methods import MethodName

_SAMPLE_ROWS = 200


def choose_method(
    opened: Sequence[Opened], config: PreTrainedConfig, rewarded: bool, taught: bool = False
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
            return "mlm", "the data is running text and the model is a masked one"
        return "text", "the data is running text"
    source = table.source
    rows = Format(source).tables(first_rows(table, _SAMPLE_ROWS, shapes.ROLES))
    rows = shapes.usual_tables(
        rows, [[c] if isinstance(c, str) else c for c in (source.columns or {}).values()]
    )
    names = names_in(rows)
    given = {fold(role) for role in source.columns or {}}
    columns = {fold(name) for name in names}

    if given & {"label", "text_pair"}:
        return "classify", "`columns` names a classifier's columns"
    paired = pairs.has_pair(Columns(pairs.PairEncoder.roles, None).match(names))
    if given & {"chosen", "rejected"} or ("completion" not in given and paired):
        if has_head(config) or is_encoder(config):
            return "reward", "the rows have a chosen and a rejected answer, and the model writes no text"
        return "dpo", "the rows have a chosen and a rejected answer"
    if has_head(config):
        return "classify", "the model is a classifier"
    if is_encoder(config):
        if len(names) <= 1:
            return "mlm", "the rows are bare texts and the model is a masked one"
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
        return "sft", "the rows have answers to imitate"
    return "sft", "the rows have no labels or preferences to learn"
