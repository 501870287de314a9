"""Training PEFT's adapters on a quantized model, and merging them into it.

`merging.py` is `merge_adapters`, and `lora.py` reads what one layer's adapters do. The other
modules wrap methods of PEFT and diffusers, once a program has a quantized weight.
"""
