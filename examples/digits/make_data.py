"""Write some of scikit-learn's handwritten digits as image files, with a question and an answer for each.

    python examples/digits/make_data.py

They are the UCI set "Optical Recognition of Handwritten Digits" (Alpaydin and Kaynak, 1998, CC BY 4.0).
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

QUESTION = "<image>Which digit is this? Answer with the digit alone."


def write_digits(file: Path, numbers: range) -> Path:
    digits = load_digits()
    (file.parent / "images").mkdir(parents=True, exist_ok=True)
    with file.open("w", encoding="utf-8") as rows:
        for number in numbers:
            name, shades = f"images/{number}.png", 255 - digits.images[number] * 255 / 16
            Image.fromarray(shades.astype(np.uint8)).save(file.parent / name)
            row = {"prompt": QUESTION, "completion": str(digits.target[number]), "images": [name]}
            print(json.dumps(row), file=rows)
    return file


if __name__ == "__main__":
    print(write_digits(Path("runs/digits-data/train.jsonl"), range(0, 1280, 8)))
    print(write_digits(Path("runs/digits-data/test.jsonl"), range(1400, 1480)))
