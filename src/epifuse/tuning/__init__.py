"""The parts of `ef.tune`, which times candidate configs and keeps the fastest correct one.

- `trial_tensors`: makes the tensors that the candidates run on.
- `verify`: checks a candidate's results against another route's.
- `pick`: times the candidates, and chooses one.
"""
