"""From documents to a tokenizer and two splits, and the cache that keeps them."""
