"""The parts of the torch.distributed backend."""
