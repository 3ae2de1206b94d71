"""The `format` of the sentiment recipes: a sentence's first words are the prompt."""

WORDS = 3


def first_words(row):
    words = row["sentence"].split()
    if len(words) <= WORDS:
        return None
    return {"prompt": " ".join(words[:WORDS]), "completion": " " + " ".join(words[WORDS:])}
