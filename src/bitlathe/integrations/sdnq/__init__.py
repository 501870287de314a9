"""Reading the checkpoints of SDNQ, another quantizer. Nothing here imports it."""
