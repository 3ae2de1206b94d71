from tiny_models import write_prose

CASES = {
    "mlm": lambda tiny, folder: {
        "model": str(tiny("roberta")),
        "data": str(write_prose(folder / "prose.txt", 16)),
        "max_length": 20,
        "documents": "line",
    }
}
