"""`compile`: from a model to native plans.

    compiled   sends each call to a tracer: `direct` for a library's models, else Dynamo's `backend`
    recorder   runs the model on fake tensors, and lists its operators over strided `views`
    lowering   turns those operators into `nodes`; what has no kernel stays a call to PyTorch
    passes     fuse and prune the nodes
    steps      gives each node its function and argument block
    arena      places the buffers
    plan       patches sizes and addresses into the blocks, and runs them

Importing this package imports no part of TorchDynamo.
"""
