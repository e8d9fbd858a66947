"""`ef.linear_cross_entropy`, built on `ef.matmul`."""
