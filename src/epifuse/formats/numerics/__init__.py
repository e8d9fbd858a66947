"""The arithmetic and memory layout of quantized formats, on plain tensors.

A quantized element is stored as a *code*. Its value is `(decode(code) - zero) * scale`, times the
global scale if there is one. Elements in a *block* share a scale and a zero point. Codes are packed
along the *packed axis*, which is the last axis throughout this package.

- `dtypes`: the PyTorch dtypes that a Program can read, compute in and store.
- `encodings`: the element types, such as e4m3, int4 and nf4. Add a new element type here.
- `recipes`: the format names, such as "mxfp4" and "nvfp4". Add a new named format here.
- `scale_blocks`: block shapes, and the conversions between elements and blocks.
- `scaling`: computes scales, and quantizes and dequantizes with them.
- `packing`: bit packing of codes, and the swizzled layout of scales.
- `sparse`: the 2:4 structured-sparse layout.
- `parts`: the tensors and metadata of a QTensor, and their validation.
- `slicing`, `joining`: views of a range of those parts, and their concatenation.
- `options`: validates the arguments of `ef.quantize`.
- `pieces`: cuts a large tensor into pieces, to bound the memory for temporaries.
- `piecewise`: quantizes and dequantizes one such piece at a time.
"""
