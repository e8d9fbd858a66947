"""`ef.accelerate`: fuse the layers of a Hugging Face transformers model, in place.

- `accelerate`: walks the model, and swaps each module that has a fused form.
- `registry`: which class of transformers gets which fused form.
- `report`: what was swapped and what was left, and how to undo it.
- `modules`: the fused forms.
- `patching`: the mechanics of giving a module a new forward pass.
"""
