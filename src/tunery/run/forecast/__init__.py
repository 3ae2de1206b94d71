"""What a run would take, found without weights: the trainer's planner on a hollow model and a ledger."""
