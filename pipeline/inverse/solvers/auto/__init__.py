"""The default solver. `plan.py` chooses the stages, `constants.py` holds their numbers, and the rest are the stages."""
