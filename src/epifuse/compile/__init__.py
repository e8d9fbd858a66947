"""Support for `torch.compile`. It is imported on first use, since importing Dynamo takes seconds.

- `dynamo`: turns an epifuse call that Dynamo is tracing into one custom operator in the graph.
"""
