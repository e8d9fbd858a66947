"""`ef.from_pretrained`, and `save_pretrained` for a model with quantized weights.

Transformers finds the files, builds the model, and loads the dense tensors. This package reads the
quantized weights into QTensors, and puts them in the model's own modules.

- `load`: the public function. `configs`: a folder's config, and the class that it names.
- `hooks`: the places where transformers' loading calls this package.
- `files`: the tensors of a folder, read one at a time.
- `layouts`: how each quantization tool stores a weight.
- `names`: which parameter each of a checkpoint's names belongs to.
- `placement`: reads the quantized weights, and puts them in the model.
- `experts`: joins the experts' weights. `offload`: keeps quantized weights on disk.
- `checks`: refuses a folder that would leave a layer random or wrong.
- `save`: overrides `save_pretrained`. `writing`: picks the layout, and makes the folder's tensors.
"""
