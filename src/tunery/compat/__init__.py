"""Other tools' commands and configs as recipes: the Trainer's, TRL's, Axolotl's and LLaMA-Factory's."""
