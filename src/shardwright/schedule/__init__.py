"""The order of a step, its buckets, its buffers and its messages, as pure data."""
