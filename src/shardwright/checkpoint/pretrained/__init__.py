"""Loads a Hugging Face folder shard by shard, as `from_pretrained` would load it whole."""
