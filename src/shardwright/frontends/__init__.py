"""The ways in: the decorators, `torch.compile` and exports. They join the stages into a callable function."""
