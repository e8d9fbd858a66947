"""The router of an `ef.nn.MoE`, in float64."""


def router_of(module):
    return module.router if module.experts.layout == "gpt_oss" else module.gate


def routed(module, x):
    """Return the tokens as rows, their logits, their chosen experts and those experts' weights."""
    rows, router = x.double().reshape(-1, x.shape[-1]), router_of(module)
    logits = rows @ router.weight.double().T + (0 if router.bias is None else router.bias)
    weights, chosen = logits.softmax(-1).topk(module.top_k)
    if module.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return rows, logits, chosen, weights
