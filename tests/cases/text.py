from tiny_models import write_prose

CASES = {
    "text": lambda tiny, folder: {
        "model": str(tiny("gpt2")),
        "data": str(write_prose(folder / "prose.txt", 30)),
        "max_length": 16,
        "documents": "line",
    }
}
