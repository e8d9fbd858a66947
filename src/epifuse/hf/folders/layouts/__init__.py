"""The ways in which a folder stores quantized weights, one for each `quant_method`.

- `base`: what every layout has. `registry`: picks the layout of a config.
- `gptq`, `awq`, `fp8`: layouts that are only read.
- `bitsandbytes`, `mxfp4`: NF4, and gpt-oss's experts, read and written.
- `compressed_config`, `compressed`, `compressed_writer`: the config of compressed-tensors, and its
  tensors as they are read and written.
- `native`: epifuse's own, for a model that no other layout can hold.
"""
