"""Python runs this at start-up under hub_stand_in.py.

It waits for the program to import `datasets`, so a benchmark that never does pays no time or memory for it.
"""

import os
import runpy
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path


class StandIn(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if spec := name == "datasets" and PathFinder.find_spec(name, path):
            spec.loader = cls(name, spec.origin)
        return spec or None

    def exec_module(self, module):
        super().exec_module(module)
        standing_in = runpy.run_path(str(Path(__file__).parents[1] / "hub_stand_in.py"))["standing_in"]
        module.load_dataset = standing_in(module.load_dataset, os.environ["HUB_STAND_IN"])


sys.meta_path.insert(0, StandIn)
