"""`compile`: from a model to native plans. Imports point down this list.

    compiled   sends each call to a tracer: `direct` for a library's models, else `through_dynamo`
    traced     one graph of the direct tracer, which `saved` keeps for the next process
    plan       patches sizes and addresses into the argument blocks, and runs its `stages`
    memory     finds each buffer: among the arguments, or in the `arena`
    steps      gives each node its kernels and argument blocks
    passes     fuse and prune the nodes, and pack the tokens of `ragged` batches
    lowering   turns operators into `nodes`; what has no kernel stays a call to PyTorch
    recorder   runs the model on fake tensors, and lists its operators over strided `views`
    adapters   hands the scales of PEFT's LoRAs to either tracer as weights

Importing this package imports no part of TorchDynamo.
"""
