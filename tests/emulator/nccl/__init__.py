"""The stand-in for NCCL: sends and receives between processes that each have an emulated card."""
