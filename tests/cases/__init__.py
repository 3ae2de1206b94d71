"""The jobs that the laws are checked on. A method joins by adding a module here with a `CASES` dict.

A case is a function from (the `tiny` fixture, a scratch folder) to recipe keys.
"""

import pkgutil
from importlib import import_module

CASES = {
    name: case
    for module in pkgutil.iter_modules(__path__)
    for name, case in import_module(f"{__name__}.{module.name}").CASES.items()
}
