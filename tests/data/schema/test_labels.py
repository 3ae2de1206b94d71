"""Labels that look alike."""

from tunery.data.schema.labels import Task, detect_task, read_label

COMPOSED, DECOMPOSED, WIDE = "caf\u00e9", "cafe\u0301", "\uff54\uff45\uff41"


def test_both_spellings_of_an_accent_are_one_label():
    found = [read_label(name, "label") for name in (COMPOSED, DECOMPOSED, "tea")]
    assert detect_task(found, None, []).labels == (COMPOSED, "tea")
    task = detect_task(found, None, [["tea", DECOMPOSED]])
    assert (task.labels, task.index(COMPOSED)) == (("tea", DECOMPOSED), 1)


def test_full_width_letters_are_lookalikes():
    assert Task("single_label", ("tea", WIDE, "milk")).lookalikes() == [["tea", WIDE]]
