import pytest

from tunery.core.spelling import nearest

KNOWN = ["local_rank", "learning_rate", "batch_size", "eval_steps", "rank", "seed", "lora_alpha"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("lerning_rate", "learning_rate"), ("Batch-Size", "batch_size"), ("rnak", "rank"), ("sed", "seed")],
)
def test_a_slip_of_the_hand_gets_its_name(typed, meant):
    assert nearest(typed, KNOWN) == meant


@pytest.mark.parametrize("typed", ["lora_rank", "save_steps", "orpo_alpha", "micro_batch_size", "task"])
def test_another_word_gets_none(typed):
    assert nearest(typed, KNOWN) is None
