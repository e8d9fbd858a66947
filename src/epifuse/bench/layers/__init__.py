"""The benchmark families for whole layers and models.

- `training.py`: the forward and backward passes of MLPs, the loss and the log-probabilities.
- `grouped.py`: grouped matmuls and mixture-of-experts layers.
- `convolutions.py`: ResNet-50's convolutions.
- `other_convolutions.py`: convolutions with few channels or many groups, chains, and gradients.
- `models.py`: Hugging Face models under `ef.accelerate`. `fine_tuning.py` compares that with Liger.
- `decoding.py`: `generate` in int4, with a static cache and without.
- `backend.py`: whole models under `torch.compile(backend="epifuse")`. `workloads.py` lists them,
  `plain_models.py` defines two, `contestants.py` runs each in a process of its own, and
  `comparison.py` checks and times those processes.
- `fp8_training.py`: models and MLPs in fp8, against torchao and against 16 bits.
- `qlora.py`: QLoRA in NF4, against LoRA on 16-bit weights.
- `distributed.py`: a tensor-parallel layer, with one process for each GPU.
"""
